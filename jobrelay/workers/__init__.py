"""Roles that call providers under a lease."""
