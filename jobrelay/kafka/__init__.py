"""Producers, readers and topics."""
