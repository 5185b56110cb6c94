"""A year of real jobs on a ledger whose clock runs fast. Only the reduced jobs may grow, and no job may cost more."""

from typing import NamedTuple

import orjson
import pytest

from tests.support.clock import LedgerClock
from tests.support.waiting import each_at_once, eventually
from tests.system.test_costs import PRICES, refusal, usage

WEEKS, QUARTER, JOBS_PER_WEEK = 52, 13, 200
RETENTION = {"retention.files_days": 10, "retention.jobs_days": 14, "retention.history_days": 28}
# Usage totals are records to keep. They grow with the days and the users, and not with the jobs.
FIGURES = """
    SELECT pg_total_relation_size(relid), (
        SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_user_tables
        WHERE schemaname = 'public' AND relname NOT IN ('reduced_jobs', 'usage_totals')
    ), (SELECT reltuples::bigint FROM pg_class WHERE oid = relid), seq_tup_read + idx_tup_fetch
    FROM pg_stat_user_tables WHERE relname = 'reduced_jobs'
"""


class Quarter(NamedTuple):
    reduced_bytes: int
    other_bytes: int
    reduced_jobs: int
    reduced_rows_read: int
    objects: int


def submit(relay, number):
    """Every fourth job has a source, and every tenth fails."""
    name = f"{number:036}"
    identity = {"source": {"id": name, "version": 1}} if number % 4 == 0 else {"key": name}
    script = {"file_bytes": 500, "status": "failed" if number % 10 == 0 else "succeeded"}
    return relay.submit(script, user=f"user {number % 20}", **identity)


@pytest.mark.long
@pytest.mark.timeout(1800)
async def test_size_and_work_stay_flat_over_a_year(idle_relay):
    relay, clock = idle_relay, await LedgerClock.install(idle_relay)
    relay.use_file(PRICES)
    relay.configure(RETENTION)
    await relay.start()
    quarters = []

    for week in range(WEEKS):
        numbers = range(week * JOBS_PER_WEEK, (week + 1) * JOBS_PER_WEEK)
        await relay.all_ended(await each_at_once(lambda it: submit(relay, it), numbers, 50))
        await clock.advance(days=7)
        await eventually(lambda: has_caught_up(relay, clock), 120)
        await relay.sql("VACUUM ANALYZE")  # Autovacuum goes by the real clock.
        if (week + 1) % QUARTER == 0:
            quarters.append(Quarter(*(await relay.sql(FIGURES))[0], len(await relay.objects())))
            print(quarters[-1])

    _, second, third, last = quarters
    assert last.reduced_jobs >= (WEEKS - 8) * JOBS_PER_WEEK
    assert last.reduced_bytes / last.reduced_jobs < 300
    assert last.other_bytes < 1.15 * second.other_bytes
    assert last.objects == second.objects == JOBS_PER_WEEK * 9 // 10
    # The one table that grows is only ever probed by key, so a new job's work does not grow with it.
    assert last.reduced_rows_read - third.reduced_rows_read < QUARTER * JOBS_PER_WEEK

    for number in range(0, last.reduced_jobs // 2, 97):
        assert (await refusal(submit(relay, number))).code == "job_erased"
    jobs = WEEKS * JOBS_PER_WEEK
    assert len(relay.sim.bills) == jobs
    assert [(it.jobs, it.failed, it.cost) for it in await usage(relay, until="2100-01-01")] == [
        (jobs, jobs // 10, str(jobs * 9 // 40))
    ]
    assert orjson.loads((await relay.command("audit", "--json")).stdout)["summary"]["breaches"] == 0


async def has_caught_up(relay, clock):
    await clock.advance(days=0)  # This ends the sweeper's rest.
    return await relay.sql("""
        SELECT 1 WHERE NOT EXISTS (SELECT FROM tasks WHERE due_at <= now() OR lease_id IS NOT NULL)
        AND NOT EXISTS (SELECT FROM assets JOIN jobs USING (job_id) WHERE finished_at < now() - interval '10 days')
        AND NOT EXISTS (SELECT FROM jobs WHERE erased_at IS NULL AND finished_at < now() - interval '14 days')
        AND NOT EXISTS (SELECT FROM jobs WHERE finished_at < now() - interval '42 days')
    """)
