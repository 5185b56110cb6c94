"""The parts of `decide`, one phase of a job to a module."""
