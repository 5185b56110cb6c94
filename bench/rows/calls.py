"""Single API calls and commands on small and large inputs, and the cost of idling, with all roles in one process."""

import subprocess
import sys
import time
from contextlib import closing

from bench.api import Api
from bench.calls.api_calls import MIB
from bench.calls.commands import Commands
from bench.calls.interfaces import ROUTES, InterfaceCalls
from bench.processes import CpuMeter, environment
from bench.profiles import profiled
from bench.rig import Rig
from bench.standard_job import Trial, attached, check, open_setting
from bench.systems.relay import JOBRELAY, Relay
from bench.tables import Cell, at_most, print_table
from bench.timing import time_each
from jobrelay.local.ports import LOOPBACK
from jobrelay.server.roles import ROLES

API_RUNS = 50
LARGE_RUNS = 5
START_RUNS = 10
LARGE_FILE_BYTES = 64 * MIB
FILE_LINES = 1000
FILL_SECONDS = 8
IDLE_SECONDS = 15
HELP_MS_MAX = 300
IDLE_PERCENT_MAX = 2


def run(rig: Rig) -> None:
    options = rig.options
    with open_setting(rig) as setting:
        relay, callback_url = Relay(setting), f"http://{setting.driver.address}/callbacks"
        relay.variables["JOBRELAY_CALLBACKS__PRIVATE_HOSTS"] = LOOPBACK
        (setting.space.folder / "jobrelay.toml").write_text(ROUTES)
        _time_starts(relay, options.count(START_RUNS, least=3))
        with relay.serving([list(ROLES)]) as serving, closing(Api(serving.target)) as api:
            commands = Commands(relay, api, options.repeats)
            with attached(JOBRELAY, setting, serving) as trial:
                setting.driver.jobs(0, in_flight=1)
                _measure_idling(trial)
                commands.time_over_all_jobs("one job")
                setting.driver.jobs(options.seconds(FILL_SECONDS), in_flight=trial.in_flight)
            check(JOBRELAY.name, setting)
            commands.time_over_all_jobs(f"{setting.driver.jobs_run:,} jobs")
            calls = InterfaceCalls(api, options.count(API_RUNS, least=3), options.count(LARGE_RUNS), callback_url)
            with profiled(options.profile, "calls", serving.pids):
                calls.time_all(options.count(LARGE_FILE_BYTES, least=MIB))
                calls.time_interfaces(relay.url, relay.api_key, options.count(LARGE_FILE_BYTES, least=MIB))
            calls.sheet.print()
            commands.time_the_rest(options.count(FILE_LINES), callback_url)
            commands.sheet.print()


def _time_starts(relay: Relay, runs: int) -> None:
    def python(code: str) -> None:
        subprocess.run([sys.executable, "-c", code], env=environment(), check=True)

    help_ms = time_each(lambda _: relay.command("--help"), range(runs)).median
    rows: list[tuple[Cell, ...]] = [("jobrelay --help", help_ms, at_most(help_ms, HELP_MS_MAX))]
    rows += [
        (f"python -c '{it}'", time_each(python, [it] * runs).median, "") for it in ("import jobrelay.client", "pass")
    ]
    print_table(("Start", "Median ms", "Target"), rows)


def _measure_idling(trial: Trial) -> None:
    options = trial.setting.rig.options
    pids = {name: pid for name, pid in trial.pids.items() if name not in ("driver", "subscriber")}
    seconds = max(3, options.seconds(IDLE_SECONDS))
    time.sleep(2)  # The last job's offsets are still to be committed.
    with profiled(options.profile, "idle", pids):
        meter = CpuMeter(pids)
        time.sleep(seconds)
        percents = meter.spent(per=seconds / 100).items()
    rows = [(name, it, at_most(it, IDLE_PERCENT_MAX) if name.startswith("jobrelay") else "") for name, it in percents]
    print_table(("Idle process", "% of a core", "Target"), rows)
