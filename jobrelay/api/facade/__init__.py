"""Replicate's own protocol, for its official SDKs. Its contract is Replicate's, so /openapi.json leaves it out."""
