"""A job layer for slow, paid, asynchronous APIs."""
