"""`decide`, its facts and its rules. Everything here is pure: no I/O, and no clock but the one passed in."""
