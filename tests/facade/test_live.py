"""Partial output, logs and token streams: through the facade, its webhooks and the native route."""

import asyncio
from unittest.mock import ANY

import orjson
import replicate

from jobrelay.sim.fal import FalSim
from tests.support.facade import Inbox, predict, provider_id, read_events, when
from tests.support.waiting import eventually

TOKENS = ["One", " and", " and", "\nlast"]
HELD = {"hold": True, "tokens": TOKENS}
ROUTES = """
[routes]
"on-fal/writer".targets = [{ provider = "fal", model = "fal-ai/writer", output = "$.output" }]
"""


def text_of(events, kind="output", decode=str):
    return "".join(decode(event.data) for event in events if event.event == kind)


def iterate(relay, prediction, into):
    client = replicate.Client(relay.api_key, base_url=f"{relay.url}/replicate")
    for token in client.predictions.get(prediction["id"]).output_iterator():
        into.append(token)


async def tokens_come_before_the_end_and_once(relay):
    prediction = await predict(relay.http, HELD)
    running, live_url = await provider_id(relay, prediction), f"/v1/jobs/{prediction['id']}/live"
    streamed, native, resumed = [], [], []
    facade = asyncio.create_task(read_events(relay.http_with(), prediction["urls"]["stream"], streamed))
    first_connection = asyncio.create_task(read_events(relay.http, live_url, native))
    await relay.sim.step(running, 2)
    await eventually(lambda: text_of(streamed) == text_of(native, decode=orjson.loads) == "One and")
    await eventually(lambda: "Token 2" in text_of(streamed, "logs"))
    first_connection.cancel()
    partial = await when(relay.http, prediction, lambda now: now["output"] == TOKENS[:2])
    assert partial["status"] == "processing" and "Token 2" in partial["logs"]
    assert (await relay.http.get(live_url)).json()["output"] == TOKENS[:2]
    assert await relay.sql("SELECT FROM live_outputs WHERE job_id = %s", prediction["id"])

    await relay.sim.step(running)
    again = asyncio.create_task(read_events(relay.http, live_url, resumed, {"Last-Event-ID": native[-1].id}))
    await eventually(lambda: text_of(resumed, decode=orjson.loads) == " and")
    await relay.sim.finish(running)
    await asyncio.gather(facade, again)
    assert text_of(streamed) == text_of(native + resumed, decode=orjson.loads) == "".join(TOKENS)
    assert (streamed[-1].event, streamed[-1].data, resumed[-1].event) == ("done", "{}", "end")
    assert text_of(streamed, "logs").count("Token 1") == 1


async def the_iterator_repeats_nothing(relay):
    prediction, iterated = await predict(relay.http, HELD), []
    running = await provider_id(relay, prediction)
    iterating = asyncio.create_task(asyncio.to_thread(iterate, relay, prediction, iterated))
    # The SDK skips what its first read shows, so that read must come first.
    await eventually(lambda: relay.sim.jobs[running].reads)
    await eventually(lambda: relay.sql("SELECT FROM live_outputs WHERE job_id = %s", prediction["id"]))
    await relay.sim.step(running, 2)
    await eventually(lambda: iterated == TOKENS[:2])
    # Even a provider that takes tokens back makes the output no shorter.
    job = relay.sim.jobs[running]
    job.steps, reads = 1, job.reads
    await eventually(lambda: job.reads >= reads + 2)
    await relay.sim.finish(running)
    await iterating
    assert iterated == TOKENS


async def webhooks_follow(relay, inbox, events):
    path = f"/{'-'.join(events) if events else 'default'}"
    prediction = await predict(relay.http, HELD, webhook=inbox.url + path, webhook_events_filter=events)
    running, events = await provider_id(relay, prediction), events or ["output", "completed"]
    if "start" in events:
        await eventually(lambda: inbox.bodies(path))
    if "logs" in events:
        await eventually(lambda: any("Simulated step" in told["logs"] for told in inbox.bodies(path)))
    await relay.sim.step(running, 2)
    if "output" in events:
        await eventually(lambda: any(told["output"] == TOKENS[:2] for told in inbox.bodies(path)))
    await relay.sim.finish(running)
    ended = await when(relay.http, prediction)

    async def all_is_sent():
        return not await relay.sql("SELECT FROM tasks WHERE job_id = %s", prediction["id"])

    await eventually(all_is_sent)
    ends = [told for told in inbox.bodies(path) if told["completed_at"]]
    before = [told for told in inbox.bodies(path) if not told["completed_at"]]
    # A webhook's stream URL is tied to no API key.
    ended["urls"]["stream"] = ANY
    assert ends == ([ended] if "completed" in events else [])
    if "logs" not in events:
        assert sum(told["output"] is None for told in before) == ("start" in events)
        assert any(told["output"] for told in before) == ("output" in events)


async def nothing_is_invented(relay, fal, inbox):
    """fal shows logs while it runs, and no output."""
    prediction = await predict(relay.http, HELD, model="on-fal/writer", webhook=f"{inbox.url}/fal")
    running, streamed = await provider_id(relay, prediction), []
    reading = asyncio.create_task(read_events(relay.http, prediction["urls"]["stream"], streamed))
    await fal.step(running, 2)
    await eventually(lambda: "Token 2" in text_of(streamed, "logs"))
    now = (await relay.http.get(f"/v1/jobs/{prediction['id']}/live")).json()
    assert (text_of(streamed), now["output"], now["progress"], inbox.bodies("/fal")) == ("", None, None, [])
    await fal.finish(running)
    await reading
    assert text_of(streamed) == "".join(TOKENS)
    assert [told["output"] for told in await eventually(lambda: inbox.bodies("/fal"))] == [TOKENS]


async def the_providers_links_are_withheld(relay, inbox):
    script = {"hold": True, "tokens": [f"{relay.sim.url}/files/partial.png"]}
    prediction = await predict(relay.http, script, webhook=f"{inbox.url}/files")
    running, streamed = await provider_id(relay, prediction), []
    reading = asyncio.create_task(read_events(relay.http, prediction["urls"]["stream"], streamed))
    await relay.sim.step(running)
    assert (await when(relay.http, prediction, lambda now: "Token 1" in now["logs"]))["output"] is None
    await eventually(lambda: "Token 1" in text_of(streamed, "logs"))
    await relay.http.post(prediction["urls"]["cancel"])
    await reading
    assert (text_of(streamed), streamed[-1].data) == ("", '{"reason":"canceled"}')
    assert [told["status"] for told in await eventually(lambda: inbox.bodies("/files"))] == ["canceled"]


async def test_live_output_passes_through_and_leaves_nothing_behind(idle_relay, monkeypatch):
    relay = idle_relay
    monkeypatch.setattr("jobrelay.workers.live.READ_SECONDS", 60)  # A read that timed out would drop a webhook.
    fal = await relay.add_account("fal", FalSim())
    relay.use_file(ROUTES)
    relay.configure({"callbacks.private_hosts": "127.0.0.1"})
    node = await relay.start()
    filters = (None, ["start"], ["logs"], ["completed"], ["start", "output", "logs", "completed"])
    async with Inbox() as inbox:
        await asyncio.gather(
            tokens_come_before_the_end_and_once(relay),
            the_iterator_repeats_nothing(relay),
            nothing_is_invented(relay, fal, inbox),
            the_providers_links_are_withheld(relay, inbox),
            *(webhooks_follow(relay, inbox, events) for events in filters),
        )

    async def no_partial_output():
        return not await relay.sql("SELECT FROM live_outputs")

    await eventually(no_partial_output)
    assert "Token 1" not in str([await relay.sql(f"SELECT * FROM {table}") for table in ("jobs", "timeline")])

    # The SDKs never reconnect, so a stream that a restart cuts must not look whole.
    prediction, streamed = await predict(relay.http, HELD), []
    reading = asyncio.create_task(read_events(relay.http, prediction["urls"]["stream"], streamed))
    await eventually(lambda: streamed)
    await node.stop()
    await reading
    assert streamed[-1].event == "error" and "cut short" in streamed[-1].data
