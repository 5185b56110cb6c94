"""`make chaos`: real servers and processes under load and faults, checked from outside."""
