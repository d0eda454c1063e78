"""The Python classes: a second door to the code behind the commands."""
