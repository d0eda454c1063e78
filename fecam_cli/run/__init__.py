"""The run directory: its files, its settings, its plan and its history."""
