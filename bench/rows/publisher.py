"""The one active publisher's ceiling: standard jobs a second whose events it moves from a full outbox into Kafka."""

import math
import time
from collections import Counter
from contextlib import closing

import psycopg

from bench.checks import expect
from bench.processes import CpuMeter
from bench.profiles import profiled
from bench.rig import Rig
from bench.standard_job import attached, open_setting
from bench.systems.relay import JOBRELAY, Relay
from bench.tables import Runs, at_least, print_costs, print_rates, print_table
from jobrelay.local.ports import free_port

JOBS = 80_000
# Enough for several batches, whatever the scale.
JOBS_LEAST = 5000
SAMPLE_SECONDS = 4
JOBS_PER_SECOND_MIN = 10_000

_KEEP_ROWS = """
    CREATE TABLE kept (LIKE outbox INCLUDING STORAGE);
    CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO kept VALUES (NEW.*); RETURN NEW; END';
    CREATE TRIGGER keep AFTER INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION keep()
"""
_COPY_ROWS = """
    WITH copied AS (
        INSERT INTO outbox (events) SELECT events FROM generate_series(1, %s) copy, kept ORDER BY copy, id RETURNING id
    ) SELECT min(id), max(id) + 1 FROM copied
"""


def run(rig: Rig) -> None:
    """The outbox is filled with copies of the rows that jobs really wrote, at full load."""
    runs = Runs()
    with open_setting(rig) as setting:
        relay, driver = Relay(setting), setting.driver
        relay.sql(_KEEP_ROWS)
        with relay.serving() as serving, attached(JOBRELAY, setting, serving) as trial:
            driver.jobs(rig.options.seconds(SAMPLE_SECONDS), in_flight=trial.in_flight)
        relay.sql("DROP TRIGGER keep ON outbox")
        copies = math.ceil(rig.options.count(JOBS, least=JOBS_LEAST) / driver.jobs_run)
        for _ in range(rig.options.repeats):
            _drain(relay, copies, runs)
        announced = Counter(record.key() for record in rig.topics.read(setting.completions_topic))
        wanted = {1 + copies * rig.options.repeats: driver.jobs_run}
        expect("Jobs by their number of completions", dict(Counter(announced.values())), wanted)
    print_rates("Jobs a second", {"jobrelay": runs})
    print_costs("CPU µs a job", {"jobrelay": runs})
    print_table(("Ceiling", "Target"), [(runs.rate, at_least(runs.rate, JOBS_PER_SECOND_MIN))])


def _drain(relay: Relay, copies: int, runs: Runs) -> None:
    """Timed from its first batch to its last, so that its start does not count."""
    setting = relay.setting
    ((first, end),) = relay.sql(_COPY_ROWS, copies)
    relay.sql("UPDATE publisher SET held_until = now()")  # The last holder of the lease was killed.
    relay.sql("CHECKPOINT")
    with (
        closing(psycopg.connect(setting.space.database_url, autocommit=True)) as ledger,
        relay.start("jobrelay", "serve", "--port", free_port(), "--roles", "publisher") as program,
    ):

        def unsealed_from() -> int:
            return ledger.execute("SELECT min(id) FROM outbox WHERE batch IS NULL").fetchone()[0] or end

        program.wait_for(lambda: unsealed_from() > first, "seal a batch")
        start, began, meter = unsealed_from(), time.monotonic(), CpuMeter({"publisher": program.pid} | setting.rig.pids)
        with profiled(setting.rig.options.profile, "publisher", {program.name: program.pid}):
            program.wait_for(lambda: unsealed_from() == end, "seal every row")
            jobs = copies * setting.driver.jobs_run * (end - start) / (end - first)
            runs.add(jobs / (time.monotonic() - began), meter.spent(per=jobs / 1e6))
        program.wait_for(lambda: not ledger.execute("SELECT FROM outbox LIMIT 1").rowcount, "empty the outbox")
