"""Roles that write to Kafka or read from it."""
