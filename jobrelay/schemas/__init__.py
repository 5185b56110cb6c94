"""Jobs, events, settings and the rule that moves jobs. Pure: no I/O."""
