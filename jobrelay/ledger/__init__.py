"""PostgreSQL: all SQL and migrations."""
