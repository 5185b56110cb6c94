"""Roles, their wiring into a process, and the supervision of processes."""
