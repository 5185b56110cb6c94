"""Live events a second in one process, catching up on a backlog."""

import sys
import time
from contextlib import closing

from bench.backlog import Backlog, open_backlog
from bench.processes import Program, running
from bench.profiles import profiled
from bench.rig import Rig
from bench.systems.quix import QUIX, deduplicating
from bench.tables import Runs, print_memory, print_rates, print_ratios
from jobrelay.local.ports import free_port

EVENTS = 320_000
# Enough for several commits, whatever the scale.
EVENTS_LEAST = 100_000
SECONDS_MAX = 1800
COMMIT_SECONDS = 1  # As jobrelay's processor commits.
FAUST = "Faust (does nothing)"


def run(rig: Rig) -> None:
    results: dict[str, Runs] = {}
    for _ in range(rig.options.repeats):
        # A ledger can take its events only once.
        with open_backlog(rig, rig.options.count(EVENTS, least=EVENTS_LEAST)) as backlog:
            for name, consume in ((FAUST, _faust), (QUIX, _quix), ("jobrelay", _jobrelay)):
                if rig.options.wants(name):
                    consume(backlog, results.setdefault(name, Runs()))
    print_rates("Events a second", results)
    print_memory(results)
    print_ratios(results, {("jobrelay", FAUST): 0.5, ("jobrelay", QUIX): 1})


def _jobrelay(backlog: Backlog, runs: Runs) -> None:
    setting = backlog.relay.setting
    with (
        backlog.relay.start("jobrelay", "serve", "--port", free_port(), "--roles", "processor") as program,
        profiled(setting.rig.options.profile, "live", {program.name: program.pid}),
    ):
        _follow(program, f"{setting.space.name}.processor", backlog, runs)
    backlog.check_ledger()


def _faust(backlog: Backlog, runs: Runs) -> None:
    """On jobrelay's own installation of Faust."""
    setting = backlog.relay.setting
    group = f"{setting.space.name}.faust"
    arguments = [setting.rig.topics.bootstrap_servers, backlog.relay.events_topic, group]
    with running(FAUST, [sys.executable, "-m", "bench.peers.faust_app", *arguments], setting.space.folder) as program:
        _follow(program, group, backlog, runs)


def _quix(backlog: Backlog, runs: Runs) -> None:
    with deduplicating(backlog, COMMIT_SECONDS) as (program, group):
        _follow(program, group, backlog, runs)


def _follow(program: Program, group: str, backlog: Backlog, runs: Runs) -> None:
    """The rate between commits of its offsets: the one sign of progress that all three give."""
    topics = backlog.relay.setting.rig.topics
    partitions = topics.partitions(backlog.relay.events_topic)
    first_seen: dict[int, float] = {}

    def at_the_end() -> bool:
        committed = sum(max(it.offset, 0) for it in observer.committed(partitions, timeout=30))
        first_seen.setdefault(committed, time.monotonic())
        return committed == backlog.events

    with closing(topics.consumer(group)) as observer:
        program.wait_for(at_the_end, "commit the whole log", SECONDS_MAX)
    # Before the first commit it was starting, and before the last it may have waited for its timer.
    commits = list(first_seen.items())
    if len(commits) > 3:
        commits = commits[1:-1]
    else:
        print(f"Note: {program.name} committed too few times, so its figure includes its start. Raise --scale.")
    (first, began), (last, ended) = commits[0], commits[-1]
    runs.add((last - first) / (ended - began), program.peak_megabytes())
