"""`improve`: learning the same classes again, from their photos, on a better network."""
