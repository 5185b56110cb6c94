"""The checks that every adapter must pass, run end to end against its provider's simulator."""
