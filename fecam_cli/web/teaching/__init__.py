"""`teach`: the page on which a person sorts a heap of photos and teaches their classes."""
