"""Commands, and the wiring of roles into a process."""
