"""Every migration only adds, and none keeps writers waiting for a time that grows with a table.

Each statement is tried on the ledger that 0.1.0 recorded, and PostgreSQL says what it locked, read and changed.
"""

import secrets

import psycopg
import pytest

from jobrelay.ledger.migrate import MIGRATIONS, steps
from jobrelay.ledger.migration_steps import steps_of
from tests.releases.record import FIXTURES

COLUMNS = """
    SELECT c.relname, attname, format_type(atttypid, atttypmod), attnotnull
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' AND attnum > 0 AND NOT attisdropped
"""
SCANS = "SELECT relname, seq_scan FROM pg_stat_xact_user_tables"
LOCKED_AGAINST_WRITERS = """
    SELECT relation::regclass::text FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'
    AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
"""
# 0.1.0 inserts whole rows into these, so a default would not spare a new column its NULL.
WRITTEN_WHOLE = {"jobs", "job_inputs", "operations", "tasks", "reviews", "assets"}


@pytest.fixture
def old_ledger(cluster):
    cluster.ensure_running()
    name = f"rules_{secrets.token_hex(5)}"
    with psycopg.connect(cluster.create_database(name), autocommit=True) as connection:
        connection.execute((FIXTURES / "release-0.1.0/ledger.sql").read_bytes())
        connection.execute("RESET search_path")
        yield connection
    cluster.drop_database(name)


def breaches(connection, migration):
    """Applies the steps of one migration. The tables that it makes itself are not yet in use."""
    columns = set(connection.execute(COLUMNS))
    in_use = {table for table, *_ in columns}
    for step in migration:
        with connection.transaction():
            scans = dict(connection.execute(SCANS).fetchall())
            connection.execute(step.sql.replace(" CONCURRENTLY", ""))
            locked = in_use & {table for (table,) in connection.execute(LOCKED_AGAINST_WRITERS)}
            read = {table for table, count in connection.execute(SCANS) if count > scans.get(table, 0)}
        if locked & read and not step.index:
            yield f"It reads a table that it has locked: {step.sql}"
        if step.is_backfill and "LIMIT" not in step.sql:
            yield f"It changes any number of rows at once: {step.sql}"
        if step.sql.startswith(("WITH", "DO")):
            yield f"It hides what it does from the runner: {step.sql}"

    now = set(connection.execute(COLUMNS))
    for table, column, *_ in columns - now:
        yield f"It removes or changes {table}.{column}"
    for table, column, _, is_required in now - columns:
        if is_required and table in WRITTEN_WHOLE:
            yield f"It refuses the NULL that an earlier release writes to {table}.{column}"


def test_every_migration_keeps_the_rules(old_ledger):
    assert [it for number in sorted(MIGRATIONS)[1:] for it in breaches(old_ledger, steps(number))] == []


def test_each_rule_can_be_broken(old_ledger):
    for text, breach in [
        ("ALTER TABLE jobs ADD CHECK (attempt > 0)", "reads a table"),
        ("ALTER TABLE jobs ADD UNIQUE (job_id, tenant)", "reads a table"),
        ("ALTER TABLE jobs ADD COLUMN luck float DEFAULT random()", "reads a table"),
        ("UPDATE jobs SET duplicates = 0", "any number of rows"),
        ("WITH all_jobs AS (UPDATE jobs SET duplicates = 0) SELECT", "hides"),
        ("ALTER TABLE jobs DROP COLUMN traceparent", "removes or changes"),
        ("ALTER TABLE jobs RENAME route TO way", "removes or changes"),
        ("ALTER TABLE tasks ADD COLUMN weight integer NOT NULL DEFAULT 0", "refuses the NULL"),
    ]:
        (found,) = breaches(old_ledger, steps_of(9000, text))
        assert breach in found
    in_two_steps = """ALTER TABLE jobs ADD CONSTRAINT tried CHECK (attempt > 0) NOT VALID;
                      ALTER TABLE jobs VALIDATE CONSTRAINT tried"""
    assert list(breaches(old_ledger, steps_of(9000, in_two_steps))) == []
