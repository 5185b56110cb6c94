"""The standard job: one submit, one create, three signed webhooks, one 64 KiB file, one completion read."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import orjson

from bench.checks import expect
from bench.load import open_driver
from bench.processes import CpuMeter
from bench.profiles import profiled
from bench.rig import Rig
from bench.stores import Store, directory
from bench.subscriber import subscribed
from bench.systems.base import Serving, Setting, System
from bench.tables import Runs

WARM_UP_SECONDS = 6
RUN_SECONDS = 10
FACADE_KEY = "keyless_"  # jobrelay makes up such a key for a create that has none.

OpenStore = Callable[[Rig], AbstractContextManager[Store]]


@dataclass(frozen=True)
class Trial:
    """A system that is ready for the driver's jobs."""

    system: System
    setting: Setting
    pids: dict[str, int]

    @property
    def in_flight(self) -> int:
        options = self.setting.rig.options
        return options.in_flight or min(self.system.in_flight, options.count(self.system.in_flight * 4, least=10))

    def warm_up(self) -> None:
        # The first job waits for connections and consumer groups.
        self.setting.driver.jobs(0, in_flight=1)
        self.setting.driver.jobs(self.setting.rig.options.seconds(WARM_UP_SECONDS), in_flight=self.in_flight)

    def throughput(self, label: str) -> Runs:
        """Jobs a second and CPU ms a job, from the first submit to the last completion."""
        options, runs = self.setting.rig.options, Runs()
        self.warm_up()
        with profiled(options.profile, label, self.pids):
            for _ in range(options.repeats):
                self.run_into(runs)
        return runs

    def run_into(self, runs: Runs) -> None:
        meter = CpuMeter(self.pids)
        outcome = self.setting.driver.jobs(self.setting.rig.options.seconds(RUN_SECONDS), in_flight=self.in_flight)
        runs.add(outcome.count / outcome.seconds, meter.spent(per=outcome.count / 1000))


@contextmanager
def open_setting(rig: Rig, open_store: OpenStore = directory) -> Iterator[Setting]:
    with rig.space() as space, open_driver(space.folder) as driver, open_store(rig) as store:
        yield Setting(rig, space, driver, store)


@contextmanager
def attached(system: System, setting: Setting, serving: Serving) -> Iterator[Trial]:
    setting.driver.aim(serving.target)
    with subscribed(setting.rig.topics, setting.completions_topic, setting.driver):
        pids = (
            serving.pids
            | setting.rig.pids
            | setting.store.pids
            | {"driver": setting.driver.pid, "subscriber": os.getpid()}
        )
        yield Trial(system, setting, pids)


@contextmanager
def checked_trial(rig: Rig, system: System, open_store: OpenStore = directory) -> Iterator[Trial]:
    with open_setting(rig, open_store) as setting, system.serve(setting) as serving:
        with attached(system, setting, serving) as trial:
            yield trial
        check(system.name, setting)


def compare_throughput(rig: Rig, label: str, systems: Sequence[System], open_store: OpenStore) -> dict[str, Runs]:
    results = {}
    for system in systems:
        if rig.options.wants(system.name):
            with checked_trial(rig, system, open_store) as trial:
                results[system.name] = trial.throughput(label)
    return results


def check(name: str, setting: Setting, other_jobs: int = 0, left_open: int = 0) -> None:
    """Each job was billed once and announced once, and the store has its file, byte for byte, and no other.

    `other_jobs` were submitted beside the driver's, and `left_open` of those never ended.
    """
    submitted, billed = setting.driver.jobs_run + other_jobs, setting.driver.bills()
    bills = {bill.id: bill for bill in billed}
    expect(f"{name}'s bills, and the jobs billed", (len(billed), len({it.key for it in billed})), (submitted,) * 2)
    jobs = [orjson.loads(record.value())["data"] for record in setting.rig.topics.read(setting.completions_topic)]
    ended = (len(jobs), len({job["provider_job_id"] for job in jobs} & bills.keys()))
    expect(f"{name}'s completions, and the jobs announced", ended, (submitted - left_open,) * 2)
    keys = set()
    for job in jobs:
        bill = bills[job["provider_job_id"]]
        key = bill.key if job["request_key"].startswith(FACADE_KEY) else job["request_key"].partition(":")[0]
        found = (key, job["state"], [it["sha256"] for it in job["output_assets"]])
        expect(f"{name}'s completion of {bill.id}", found, (bill.key, "completed", [bill.sha256]))
        keys.add(job["output_assets"][0]["key"])
    expect(f"{name}'s objects that are missing or unannounced", sorted(keys ^ setting.store.keys())[:5], [])
    for job in jobs:
        (asset,) = job["output_assets"]
        expect(f"{name}'s object {asset['key']}", setting.store.sha256(asset["key"]), asset["sha256"])
