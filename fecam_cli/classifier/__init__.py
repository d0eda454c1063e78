"""The classifier and its mathematics: arrays in, arrays out, and no I/O."""
