"""`Run`, and all that it does with a run directory. docs/architecture.md is the guide."""
