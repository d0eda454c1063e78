"""The servers of `serve` and `teach`, and their pages."""
