"""The longest that any job waits when one of two workers is killed, on default settings."""

import threading

import psutil

from bench.checks import expect
from bench.options import parse_layout
from bench.rig import Rig
from bench.standard_job import attached, check, open_setting
from bench.systems.relay import JOBRELAY, Relay
from bench.tables import at_most, print_table

LAYOUT = "api,receiver,submitter/rest/rest"
JOBS_PER_SECOND = 50
# Large enough that the kill is likely to cut a copy short.
FILE_BYTES = 2**20
KILL_AFTER_SECONDS = 2
SECONDS_MAX = 15


def run(rig: Rig) -> None:
    """The runs kill the two in turn, and either may be the active publisher."""
    rows = [(f"Worker {1 + repeat % 2}", _longest_wait(rig, 1 + repeat % 2)) for repeat in range(rig.options.repeats)]
    print_table(("Killed", "Longest wait in seconds", "Target"), [(*row, at_most(row[1], SECONDS_MAX)) for row in rows])


def _longest_wait(rig: Rig, worker: int) -> float:
    with open_setting(rig) as setting, Relay(setting).serving(parse_layout(LAYOUT)) as serving:
        victim = psutil.Process(list(serving.pids.values())[worker])
        with attached(JOBRELAY, setting, serving):
            setting.driver.jobs(4, rate=5)  # Until both have joined the consumer group.
            threading.Timer(KILL_AFTER_SECONDS, victim.kill).start()
            outcome = setting.driver.jobs(2 * KILL_AFTER_SECONDS, rate=JOBS_PER_SECOND, file_bytes=FILE_BYTES)
            setting.driver.jobs(1, rate=5)  # Time for the sweeper.
        expect("The killed worker", victim.status(), psutil.STATUS_ZOMBIE)
        check(JOBRELAY.name, setting)
    return max(outcome.latency_ms) / 1000
