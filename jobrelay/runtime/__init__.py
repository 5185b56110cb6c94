"""Loops, batching, backoff, guarded HTTP and logging."""
