"""Signed webhooks a second in one process, each answered after Kafka's ack."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

from bench import programs
from bench.checks import expect
from bench.load import Target
from bench.processes import CpuMeter, running
from bench.profiles import profiled
from bench.rig import Rig
from bench.standard_job import open_setting
from bench.systems.base import Serving, Setting
from bench.systems.relay import Relay
from bench.systems.uvicorn import uvicorn_command
from bench.tables import Runs, print_costs, print_rates, print_ratios
from jobrelay.local.ports import LOOPBACK, free_port, is_listening
from jobrelay.net.tokens import WebhookTokens
from jobrelay.schemas.names import new_id

CONNECTIONS = 256
JOBS = 20_000
WARM_UP_SECONDS = 3
RUN_SECONDS = 6


def run(rig: Rig) -> None:
    results = {}
    with open_setting(rig) as setting:
        relay = Relay(setting)
        tokens = WebhookTokens(relay.secret_key)
        urls = [f"{relay.url}/webhooks/replicate/{tokens.make('replicate', new_id('job'), 1)}" for _ in range(JOBS)]
        if rig.options.wants("jobrelay"):
            with relay.serving([["receiver"]]) as serving:
                results["jobrelay"] = _measure("jobrelay", setting, serving, urls, relay.events_topic)
        if rig.options.wants("FastAPI"):
            topic = rig.topics.create(f"{setting.space.name}.fastapi")
            with _fastapi(setting, topic) as serving:
                results["FastAPI"] = _measure("FastAPI", setting, serving, urls, topic)
    print_rates("Webhooks a second", results)
    print_costs("CPU µs a webhook", results)
    print_ratios(results, {("jobrelay", "FastAPI"): 2})


@contextmanager
def _fastapi(setting: Setting, topic: str) -> Iterator[Serving]:
    port = free_port()
    command = uvicorn_command(programs.peer_python("fastapi"), "bench.peers.fastapi_app:app", port)
    with running("FastAPI", command, setting.space.folder, setting.peer_variables(topic)) as server:
        server.wait_for(lambda: is_listening(port), "listen")
        yield Serving(Target([], [f"{LOOPBACK}:{port}"]), {server.name: server.pid})


def _measure(name: str, setting: Setting, serving: Serving, urls: list[str], topic: str) -> Runs:
    rig, driver, runs = setting.rig, setting.driver, Runs()
    pids = serving.pids | {"Kafka": rig.pids["Kafka"], "driver": driver.pid}
    driver.aim(serving.target)
    answered = driver.webhooks(rig.options.seconds(WARM_UP_SECONDS), CONNECTIONS, urls).count
    with profiled(rig.options.profile, "webhooks", pids):
        for _ in range(rig.options.repeats):
            meter = CpuMeter(pids)
            outcome = driver.webhooks(rig.options.seconds(RUN_SECONDS), CONNECTIONS, urls)
            runs.add(outcome.count / outcome.seconds, meter.spent(per=outcome.count / 1e6))
            answered += outcome.count
    expect(f"{name}'s answer to a wrong signature", _post_wrongly_signed(serving.target.receivers[0], urls[0]), 401)
    expect(f"Webhooks that {name} put in Kafka", len({record.key() for record in rig.topics.read(topic)}), answered)
    return runs


def _post_wrongly_signed(address: str, url: str) -> int:
    headers = {"webhook-id": "msg_1", "webhook-timestamp": str(int(time.time())), "webhook-signature": "v1,AAAA"}
    with closing(HTTPConnection(address)) as connection:
        connection.request("POST", urlsplit(url).path, b'{"id":"a","status":"succeeded"}', headers)
        return connection.getresponse().status
