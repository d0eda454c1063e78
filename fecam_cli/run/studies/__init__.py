"""The commands that score many classifiers: `compare`, `ablate`, `tune` and `table`."""
