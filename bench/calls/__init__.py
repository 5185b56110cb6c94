"""The cases of the row `calls`."""
