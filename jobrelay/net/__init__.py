"""HTTP in both directions: the guarded client, reading and refusing requests, and signed tokens and links."""
