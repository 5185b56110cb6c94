"""Background loops, and the batching of their work."""
