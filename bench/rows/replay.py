"""A million events through `jobrelay replay --apply`, timed as a whole command."""

import time

from bench.backlog import Backlog, open_backlog
from bench.checks import expect
from bench.processes import Program
from bench.profiles import profiled
from bench.rig import Rig
from bench.systems.quix import QUIX, deduplicating
from bench.tables import Runs, print_memory, print_rates, print_ratios

EVENTS = 1_000_000
SECONDS_MAX = 1800
QUIX_COMMIT_SECONDS = 5  # Its default.
BEHIND, CURRENT = "jobrelay (every job advances)", "jobrelay (ledger is current)"


def run(rig: Rig) -> None:
    results: dict[str, Runs] = {}
    with open_backlog(rig, rig.options.count(EVENTS, least=1000)) as backlog:
        print(f"\n{backlog.events:,} events of {backlog.jobs:,} jobs")
        if rig.options.wants("jobrelay"):
            # Only the first replay finds anything to do, so that case has one run.
            for name in (BEHIND, *[CURRENT] * rig.options.repeats):
                _replay(backlog, name, results.setdefault(name, Runs()))
        if rig.options.wants(QUIX):
            for _ in range(rig.options.repeats):
                with deduplicating(backlog, QUIX_COMMIT_SECONDS) as (program, _):
                    _time(program, backlog, results.setdefault(QUIX, Runs()))
    print_rates("Events a second", results)
    print_memory(results)
    print_ratios(results, {(BEHIND, QUIX): 1, (CURRENT, QUIX): 2})


def _replay(backlog: Backlog, name: str, runs: Runs) -> None:
    setting = backlog.relay.setting
    report = setting.space.folder / "differences"
    with report.open("wb") as output, backlog.relay.start(name, "replay", "--apply", stdout=output) as program:
        with profiled(setting.rig.options.profile, "replay", {name: program.pid}):
            _time(program, backlog, runs)
        if f"{backlog.events} events replayed" not in program.log.read_text():
            raise program.failure(f"did not report {backlog.events} events")
    expect("Whether the replay reported differences", report.stat().st_size > 0, name == BEHIND)
    backlog.check_ledger()
    # Vacuum would follow so many changes, in the middle of the next run.
    if name == BEHIND:
        backlog.relay.sql("VACUUM ANALYZE")
        backlog.relay.sql("CHECKPOINT")


def _time(program: Program, backlog: Backlog, runs: Runs) -> None:
    program.finish(SECONDS_MAX)
    runs.add(backlog.events / (time.monotonic() - program.started_at), program.peak_megabytes())
