"""Copies a job's files into the store, then ends the job."""
