"""What `jobrelay doctor` checks, a module to a subject."""
