"""Standard jobs a second with one feature each, beside plain ones, and the calls on a group of 10,000."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import orjson

from bench.api import Api, job_request, new_key
from bench.checks import expect
from bench.load import MODEL, Target
from bench.rig import Rig
from bench.standard_job import Trial, attached, check, open_setting
from bench.systems.relay import JOBRELAY, Relay
from bench.tables import Cell, Runs, print_table
from jobrelay.local.ports import LOOPBACK

GROUP_JOBS = 10_000
BATCH_JOBS = 1000
PRICED = "acme/priced"
SETTINGS = f"""
callbacks.private_hosts = ["{LOOPBACK}"]
providers.replicate.prices."{PRICED}".per_job = 0.01
routes.paint.targets = [{{ provider = "replicate", model = "{MODEL}" }}]
"""


def run(rig: Rig) -> None:
    with open_setting(rig) as setting:
        (setting.space.folder / "jobrelay.toml").write_text(SETTINGS)
        relay, plain = Relay(setting), {"provider": "replicate", "model": MODEL}
        with relay.serving() as serving, attached(JOBRELAY, setting, serving) as trial:
            target = serving.target

            def having(fields: dict[str, str]) -> Target:
                return replace(target, fields=orjson.dumps(fields).decode()[1:-1])

            with closing(Api(target)) as api:
                api.call("PUT", "/v1/users/ann/budget", {"amount": "1000000", "period": "month"})
                trial.warm_up()
                _compare(
                    trial,
                    {
                        "Plain": target,
                        "On a route": having({"route": "paint"}),
                        "Priced, all under one budget": having(plain | {"model": PRICED, "user": "ann"}),
                        "With a callback": having(
                            plain | {"callback_url": f"http://{setting.driver.address}/callbacks"}
                        ),
                        "All in one group": having(plain | {"group": "one"}),
                        "The facade's run(), 256 at once": replace(
                            target, submit_path=f"/replicate/v1/models/{MODEL}/predictions", is_facade=True
                        ),
                    },
                )
                grouped = _time_a_group(api, rig.options.count(GROUP_JOBS, least=10))
            setting.driver.settle()
            while relay.sql("SELECT EXISTS (SELECT FROM outbox)")[0][0]:
                time.sleep(0.2)
        check(JOBRELAY.name, setting, other_jobs=grouped)


def _compare(trial: Trial, targets: dict[str, Target]) -> None:
    """The features take turns, so that a drift in the machine's speed falls on all of them."""
    results = {name: Runs() for name in targets}
    for _ in range(trial.setting.rig.options.repeats):
        for name, target in targets.items():
            trial.setting.driver.aim(target)
            trial.run_into(results[name])
    rows = [(name, it.rate, it.rate / results["Plain"].rate, sum(it.cost.values())) for name, it in results.items()]
    print_table(("Jobs", "A second", "Of plain", "CPU ms a job"), rows)


def _time_a_group(api: Api, count: int) -> int:
    rows: list[tuple[Cell, ...]] = []

    def timed(name: str, call: Callable[[], object]) -> None:
        began = time.perf_counter()
        call()
        rows.append((name, (time.perf_counter() - began) * 1000))

    def create() -> None:
        for start in range(0, count, BATCH_JOBS):
            keys = [new_key() for _ in range(min(BATCH_JOBS, count - start))]
            api.call("POST", "/v1/jobs/batch", {"jobs": [job_request(it) | {"key": it, "group": "big"} for it in keys]})

    def wait() -> None:
        group = api.json("GET", "/v1/groups/big", headers={"Prefer": "wait=250"})
        expect("The group's completed jobs", (group["states"]["completed"], bool(group["ended_at"])), (count, True))

    timed("Create, in batches", create)
    timed("Close", lambda: api.call("POST", "/v1/groups/big/close", {}))
    timed("Wait for its end", wait)
    timed("Read", lambda: api.call("GET", "/v1/groups/big"))
    print_table((f"A group of {count:,}", "ms"), rows)
    return count
