"""The console's queries read a bounded part of a big ledger. Rows are counted, since times depend on the machine."""

from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from jobrelay.ledger.database import Database
from jobrelay.ledger.statements import SQL
from jobrelay.service import browsing, trends
from tests.support.console import Person

JOBS = 200_000
# A job a second up to now. One in 50 failed, and the small tenant, provider and model have only the oldest.
FILL = f"""
INSERT INTO jobs SELECT copy.*
FROM jobs job, generate_series(1, {JOBS}) n, LATERAL (
    SELECT string_agg(substr('0123456789ABCDEFGHJKMNPQRSTVWXYZ', (ms >> low & 31)::int + 1, 1), '' ORDER BY low DESC)
    FROM CAST((extract(epoch FROM now()) - ({JOBS} - n + 2)) * 1000 AS bigint) ms, generate_series(0, 45, 5) low
) id(time), jsonb_populate_record(job, jsonb_build_object(
    'job_id', 'job_' || id.time || repeat('0', 16), 'request_key', n::text,
    'tenant', CASE WHEN n < 100 THEN 'small' ELSE 'default' END,
    'provider', CASE WHEN n < 100 THEN 'old' ELSE 'replicate' END,
    'model', CASE WHEN n < 100 THEN 'acme/rare' ELSE 'acme/painter' END,
    'user', 'user ' || mod(n, 1000), 'group', 'group ' || n / 100,
    'state', CASE WHEN mod(n, 50) = 0 THEN 'failed' ELSE 'completed' END,
    'error', CASE WHEN mod(n, 50) = 0 THEN '{{"code": "provider_failed", "message": ""}}'::jsonb END,
    'created_at', now() - make_interval(secs => {JOBS} - n + 2),
    'finished_at', now() - make_interval(secs => {JOBS} - n))) copy
"""


def jobs_read(plan):
    own = plan["Actual Loops"] * (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0))
    return own * (plan.get("Relation Name") == "jobs") + sum(map(jobs_read, plan.get("Plans", ())))


@pytest.mark.long
async def test_no_page_reads_much_of_a_big_ledger(relay, monkeypatch):
    monkeypatch.setattr(trends, "JOBS_READ_MAX", 2000)
    monkeypatch.setattr(browsing, "COUNT_MAX", 1000)
    monkeypatch.setattr(browsing, "GROUPED_JOBS_READ_MAX", 2000)
    job = await relay.run()
    await relay.sql(FILL)
    await relay.sql("INSERT INTO job_inputs SELECT job_id, '{}' FROM jobs WHERE state = 'failed'")
    await relay.sql("ANALYZE")
    await relay.stop_all()
    await relay.start(["api"])
    asked, rows = [], Database.rows
    monkeypatch.setattr(
        Database, "rows", lambda self, name, /, **it: asked.append((name, it)) or rows(self, name, **it)
    )

    yesterday = (datetime.now(UTC) - timedelta(days=1)).isoformat()
    paths = ["", "?last=7d", "/jobs", "/jobs?provider=old", "/jobs?state=failed", "/jobs?last=1h", "/groups"]
    paths += ["/retry?as_of=9000-01-01", "/jobs?model=acme/rare", "/jobs?model=acme/painter", "/jobs?model=none"]
    paths += ["/jobs?user=user 7", "/jobs?group=group 7", "/jobs?erring=true", "/spend?by=user"]
    paths += [f"/jobs?ended_since={yesterday[:13]}:00&ended_until={yesterday[:13]}:30&provider=old"]
    for key in (relay.api_key, await relay.new_key("small"), await relay.new_key("default")):
        person = await Person.log_in(relay, key)
        for path in (*paths, f"/jobs?until={yesterday[:16]}", "/search?q=nothing"):
            await person.get(path)
    await person.get(f"/jobs/{job.job_id}")

    assert {"ends_by_step", "count_browsed_jobs", "retryable_jobs", "successor_jobs"} <= {name for name, _ in asked}
    with psycopg.connect(relay.database_url) as connection:
        for name, values in asked:
            explained = connection.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {SQL[name]}", values, prepare=False)
            assert jobs_read(explained.fetchone()[0][0]["Plan"]) < JOBS / 6, f"{name} {values}"
