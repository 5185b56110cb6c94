"""A ledger of 5 million finished and 100,000 open jobs, against an empty one."""

import shutil
import time
from contextlib import closing
from functools import partial

from bench.api import Api
from bench.checks import Failed, expect
from bench.cloning import Copies, fill, ordered_name, scattered_name
from bench.processes import MEGABYTE
from bench.rig import Rig
from bench.standard_job import attached, check, checked_trial, open_setting
from bench.systems.relay import JOBRELAY, Relay
from bench.tables import Cell, at_most, print_costs, print_rates, print_ratios, print_table
from bench.timing import time_each

FINISHED = 5_000_000
OPEN = 100_000
DISK_BYTES_PER_JOB = 5000
QUERY_MS_MAX = 50
QUERY_RUNS = 5
EMPTY, BIG = "jobrelay (empty ledger)", "jobrelay (big ledger)"


def run(rig: Rig) -> None:
    finished, still_open = rig.options.count(FINISHED, least=1000), rig.options.count(OPEN, least=100)
    if shutil.disk_usage(rig.disk).free < (needed := finished * DISK_BYTES_PER_JOB):
        raise Failed(f"It needs {needed / 1e9:.0f} GB free in {rig.disk.parent}. Lower --scale, or make room.")
    with checked_trial(rig, JOBRELAY) as trial:
        results = {EMPTY: trial.throughput("big-ledger empty")}
    with open_setting(rig) as setting:
        relay = Relay(setting)
        _grow(relay, finished, still_open)
        with relay.serving() as serving, attached(JOBRELAY, setting, serving) as trial:
            with closing(Api(serving.target)) as api:
                _time_queries(api, finished)
            results[BIG] = trial.throughput("big-ledger big")
        check(BIG, setting, other_jobs=3, left_open=1)
    print_rates("Jobs a second", results)
    print_costs("CPU ms a job", results)
    print_ratios(results, {(BIG, EMPTY): 0.75})


def _grow(relay: Relay, finished: int, still_open: int) -> None:
    """Half of the finished jobs have a source. The open ones are the newest."""
    with relay.serving() as serving, closing(Api(serving.target)) as api:
        relay.setting.driver.aim(serving.target)
        keyed, sourced, queued = api.completed_job(), api.completed_job(with_source=True), api.queued_job()
        relay.setting.driver.settle()
    began, half, end = time.monotonic(), finished // 2, finished + still_open
    fill(
        relay,
        [Copies(keyed, range(half)), Copies(sourced, range(half, finished)), Copies(queued, range(finished, end))],
    )
    counts = relay.sql("SELECT count(finished_at), count(*) - count(finished_at) FROM jobs")[0]
    expect("Finished and open jobs", counts, (finished + 2, still_open + 1))
    size = relay.sql("SELECT pg_database_size(current_database())")[0][0] // MEGABYTE
    print(
        f"\n{finished:,} finished and {still_open:,} open jobs: {size:,} MB, made in {time.monotonic() - began:.0f} s"
    )


def _queries(finished: int) -> list[tuple[str, int]]:
    """Each with the number of items that it must return. Those that find nothing may read the most."""
    old, keyed, sourced = ordered_name(finished // 4), scattered_name(finished // 4), scattered_name(finished - 1)
    return [
        ("jobs", 50),
        (f"jobs?cursor=job_{old}", 50),
        ("jobs?state=completed", 50),
        ("jobs?state=queued", 50),
        ("jobs?state=failed", 0),
        ("jobs?provider=replicate", 50),
        ("jobs?provider=unused", 0),
        ("jobs?tenant=default", 50),
        ("jobs?tenant=default&state=completed", 50),
        ("jobs?tenant=unused", 0),
        ("jobs?tenant=unused&state=queued", 0),
        (f"jobs?provider_job_id={keyed}", 1),
        (f"jobs?request_key={keyed}", 1),
        (f"jobs?tenant=default&request_key={keyed}", 1),
        (f"jobs?source_id={sourced}", 1),
        (f"jobs?tenant=default&source_id={sourced}", 1),
        (f"sources/{sourced}/current", 1),
        (f"jobs/job_{old}", 1),
        (f"jobs/job_{old}/events", 1),
        ("reviews", 0),
        ("reviews?resolved=true", 0),
        ("unmatched-events", 0),
        ("providers", 1),
    ]


def _time_queries(api: Api, finished: int) -> None:
    rows: list[tuple[Cell, ...]] = []
    for path, items in _queries(finished):
        try:
            timing = time_each(partial(api.json, "GET"), [f"/v1/{path}"] * QUERY_RUNS)
        except Failed as error:  # Such as a query that runs into the server's time limit.
            rows.append((f"/v1/{path}", items, None, None, f"MISSED: {error}"))
            continue
        answer = timing.results[0]
        expect(f"Items from {path}", len(answer.get("items", [answer])), items)
        rows.append((f"/v1/{path}", items, timing.ms[0], timing.median, at_most(timing.median, QUERY_MS_MAX)))
    print_table(("GET", "Items", "First ms", "Median ms", "Target"), rows)
