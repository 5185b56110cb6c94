"""The alternatives' own code. It runs in their environments, and imports nothing of jobrelay."""
