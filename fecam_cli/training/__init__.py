"""Training a backbone on the base task."""
