"""Use cases, shared by every interface."""
