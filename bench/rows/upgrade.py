"""How long creates wait while a ledger of 5 million jobs is migrated under a running 0.1.0."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from bench.api import Api, job_request, new_key
from bench.checks import expect
from bench.cloning import Copies, fill
from bench.load import Target
from bench.options import parse_layout
from bench.processes import MEGABYTE
from bench.rig import Rig
from bench.standard_job import check, open_setting
from bench.systems.relay import COMMAND, Relay
from bench.tables import Cell, at_most, print_table
from tests.support.release import released_command

JOBS = 5_000_000
# A migration reads no other table that grows with the jobs, so the copies have rows in these alone.
TABLES = ("jobs", "assets")
LAYOUT = parse_layout("api,receiver,submitter/rest")
CALLERS = 4
PAUSE_SECONDS = 0.05
WAIT_MS_MAX = 1000


def run(rig: Rig) -> None:
    jobs = rig.options.count(JOBS, least=1000)
    with open_setting(rig) as setting:
        relay = Relay(setting, released_command(setting.space.folder / "release"))
        _grow(relay, jobs)
        with relay.serving(LAYOUT) as serving:
            setting.driver.aim(serving.target)
            with closing(Api(serving.target)) as api:
                api.completed_job()
            with _creating(serving.target) as before:
                time.sleep(rig.options.seconds(5))
            began, relay.program = time.monotonic(), COMMAND
            with _creating(serving.target) as during:
                relay.command("migrate")
            print(f"Migrated in {time.monotonic() - began:.0f} s")
            print_table(
                ("Creates", "Count", "Median ms", "Slowest ms", "Target"),
                [_row("before", before), _row("during", during)],
            )
            _wait_until_announced(relay)
        check("jobrelay", setting, other_jobs=2 + len(before) + len(during))


def _grow(relay: Relay, jobs: int) -> None:
    with relay.serving(LAYOUT) as serving, closing(Api(serving.target)) as api:
        relay.setting.driver.aim(serving.target)
        original = api.completed_job()
        relay.setting.driver.settle()
    began = time.monotonic()
    fill(relay, [Copies(original, range(jobs))], TABLES)
    ((count, size),) = relay.sql("SELECT count(*), pg_database_size(current_database()) FROM jobs")
    expect("Jobs", count, jobs + 1)
    print(f"\n{jobs:,} jobs: {size // MEGABYTE:,} MB, made in {time.monotonic() - began:.0f} s", flush=True)


@contextmanager
def _creating(target: Target) -> Iterator[list[float]]:
    """Collects each create's milliseconds. One that is not answered with 201 fails the row."""
    waits: list[float] = []
    stop = threading.Event()

    def call() -> None:
        with closing(Api(target)) as api:
            while not stop.wait(PAUSE_SECONDS):
                began = time.perf_counter()
                api.submit(job_request(new_key()))
                waits.append((time.perf_counter() - began) * 1000)

    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(call) for _ in range(CALLERS)]
        try:
            yield waits
        finally:
            stop.set()
        for caller in callers:
            caller.result()


def _row(when: str, waits: list[float]) -> tuple[Cell, ...]:
    return when, len(waits), sorted(waits)[len(waits) // 2], max(waits), at_most(max(waits), WAIT_MS_MAX)


def _wait_until_announced(relay: Relay) -> None:
    left = "SELECT (SELECT count(*) FROM tasks WHERE kind <> 'sweep') + (SELECT count(*) FROM outbox)"
    deadline = time.monotonic() + 60
    while relay.sql(left) != [(0,)] and time.monotonic() < deadline:
        time.sleep(0.1)
