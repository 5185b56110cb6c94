"""Usage reports over a month of 5 million jobs."""

import time
from contextlib import closing
from functools import partial

from bench.api import Api
from bench.checks import expect
from bench.rig import Rig
from bench.standard_job import open_setting
from bench.systems.relay import Relay
from bench.tables import Cell, at_most, print_table
from bench.timing import time_each

JOBS = 5_000_000
USERS = 5000
MODELS_PER_USER = 2
DAYS = 31
REPORT_MS_MAX = 200
RUNS = 5
MONTH, ACROSS = "since=2026-01-01&until=2026-02-01", "since=2026-01-02&until=2026-02-02"

# One change for each user, model and day, as the jobs' own transactions would have added up to.
_FILL = """
INSERT INTO usage_changes
SELECT date '2026-01-01' + day, 'default', 'user-' || u, 'replicate', 'acme/model-' || (u + m) % 20, '',
       {each}, 0, 0, 0, 0, {each} * 2.5, {each} * 0.0125, 0, 0, {each} * 0.0125, 0, 9, '{{}}'
FROM generate_series(0, {days} - 1) day, generate_series(1, {users}) u, generate_series(1, {models}) m
"""


def run(rig: Rig) -> None:
    users = rig.options.count(USERS, least=20)
    each = -(-JOBS // (USERS * MODELS_PER_USER * DAYS))
    jobs = each * users * MODELS_PER_USER * DAYS
    with open_setting(rig) as setting, (relay := Relay(setting)).serving() as serving:
        relay.sql(_FILL.format(each=each, days=DAYS, users=users, models=MODELS_PER_USER))
        while relay.sql("SELECT EXISTS (SELECT FROM usage_changes)")[0][0]:
            time.sleep(0.2)
        relay.sql("VACUUM ANALYZE usage_changes, usage_totals")
        print(f"\n{jobs:,} jobs of {users:,} users")
        rows: list[tuple[Cell, ...]] = []
        with closing(Api(serving.target)) as api:
            for query, counted in (
                *((f"by={by}&{MONTH}", jobs) for by in ("tenant", "model", "day,model", "user", "user,model")),
                (f"by=day&user=user-7&{MONTH}", jobs // users),
                (f"by=model&{ACROSS}", jobs // DAYS * (DAYS - 1)),
                (f"by=user&{ACROSS}", jobs // DAYS * (DAYS - 1)),
            ):
                timing = time_each(partial(api.json, "GET"), [f"/v1/usage?{query}"] * RUNS)
                items = timing.results[0]["items"]
                expect(f"Jobs from {query}", sum(item["jobs"] for item in items), counted)
                rows.append((query, len(items), timing.ms[0], timing.median, at_most(timing.median, REPORT_MS_MAX)))
    print_table(("GET /v1/usage", "Rows", "First ms", "Median ms", "Target"), rows)
