"""Simulated providers. They share no code with the adapters that they test."""
