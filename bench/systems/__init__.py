"""Starts and stops each system that runs the standard job."""
