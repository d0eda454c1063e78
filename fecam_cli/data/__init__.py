"""Data set readers, image decoding and task protocols."""
