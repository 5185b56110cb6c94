"""A ledger that has reduced a year of jobs, at 10,000 a day, against an empty one."""

from bench.cloning import without_indexes
from bench.rig import Rig
from bench.standard_job import attached, check, checked_trial, open_setting
from bench.systems.relay import JOBRELAY, Relay
from bench.tables import print_costs, print_rates, print_ratios

JOBS = 3_650_000
EMPTY, OLD = "jobrelay (empty ledger)", "jobrelay (after a year)"
_FILL = """
    INSERT INTO reduced_jobs (key_digest, provider_digest, finished_at, job_id, tenant)
    SELECT md5('key ' || n)::uuid, md5(n::text)::uuid, now(), 'job_' || lpad(n::text, 26, '0'), 'default'
    FROM generate_series(1, %s) n
"""


def run(rig: Rig) -> None:
    with checked_trial(rig, JOBRELAY) as trial:
        results = {EMPTY: trial.throughput("year empty")}
    with open_setting(rig) as setting:
        relay = Relay(setting)
        with without_indexes(relay, ["reduced_jobs"]):
            relay.sql(_FILL, rig.options.count(JOBS, least=1000))
        relay.sql("VACUUM (FREEZE, ANALYZE) reduced_jobs")
        relay.sql("CHECKPOINT")
        with relay.serving() as serving, attached(JOBRELAY, setting, serving) as trial:
            results[OLD] = trial.throughput("year old")
        check(OLD, setting)
    print_rates("Jobs a second", results)
    print_costs("CPU ms a job", results)
    print_ratios(results, {(OLD, EMPTY): 0.9})
