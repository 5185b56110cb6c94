import asyncio

import psycopg
import pytest

from jobrelay.ledger.database import Database
from jobrelay.ledger.migrate import MIGRATIONS, migrate

ADD_END = """INSERT INTO timeline (job_id, at, kind, state, source, detail)
             SELECT job_id, now(), 'state', '{}', 'api', '' FROM jobs"""
IMPOSSIBLE = [
    ("UPDATE jobs SET state = 'running'", "state_fits_finish_time"),
    ("UPDATE jobs SET state = 'done'", "state_fits_finish_time"),
    ("UPDATE jobs SET state = 'failed'", "error_exactly_when_failed"),
    ("UPDATE jobs SET provider_job_id = NULL", "progress_needs_provider_job"),
    ("UPDATE jobs SET latch = NULL", "completed_needs_provider_end"),
    ("UPDATE jobs SET source_id = 'doc'", "source_has_version"),
    ("UPDATE jobs SET request_key = 'same'", "one_job_per_key"),
    ("UPDATE operations SET resource_id = 'same'", "one_job_per_provider_job"),
    ("UPDATE operations SET resource_id = NULL", "accepted_has_resource"),
    ("UPDATE operations SET uncertain_since = now()", "uncertain_was_sent"),
    ("UPDATE assets SET sha256 = 'abc'", "sha256_is_whole"),
    (ADD_END.format("canceled"), "each_state_and_one_end_once"),
    (ADD_END.format("creating"), "each_state_and_one_end_once"),
    ("UPDATE publisher SET sealed = retired + 2", "one_batch_in_flight"),
]


async def test_impossible_rows_are_refused(relay):
    await relay.all_ended(await relay.submit_many(2))
    for statement, constraint in IMPOSSIBLE:
        with pytest.raises(psycopg.IntegrityError) as refusal:
            await relay.sql(statement)
        assert refusal.value.diag.constraint_name == constraint


async def test_migrations_run_once_from_several_places(idle_relay):
    idle_relay.configure({"database.url": idle_relay.cluster.create_database(f"{idle_relay.name}_empty")})
    applied = await asyncio.gather(*(migrate(Database(idle_relay.settings)) for _ in range(4)))
    assert sorted(map(len, applied)) == [0, 0, 0, len(MIGRATIONS)]
