"""Which webhooks are sent, in what order, and how often."""

import json

import pytest

from jobrelay.sim import sender
from jobrelay.sim.signing import Signer


@pytest.fixture
async def running(sim, caller, receiver, until):
    """The id of a held prediction whose `start` webhook has come and been forgotten."""
    id = (await caller.subscribe(receiver, hold=True))["id"]
    await until(lambda: sim.deliveries)
    receiver.received.clear()
    sim.deliveries.clear()
    return id


def message_ids(receiver):
    return {webhook.headers["webhook-id"] for webhook in receiver.received}


def test_the_published_signature_vector():
    signer = Signer("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")
    headers = signer.headers("msg_p5jXN8AQM9LWM0D4loKWxJek", b'{"test": 2432232314}', 1614265330)
    assert headers["webhook-signature"] == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (["completed"], [("succeeded", True)]),
        (["start"], [("processing", False)]),
        (["logs"], [("processing", False)]),
        (["start", "completed"], [("processing", False), ("succeeded", True)]),
        (None, [("processing", True), ("succeeded", True)]),
    ],
)
async def test_the_filter(sim, caller, receiver, until, events, expected):
    await caller.read((await caller.subscribe(receiver, events, hold=True))["id"])
    await sim.finish()
    await until(lambda: len(sim.deliveries) >= len(expected))
    assert sorted((body["status"], bool(body["output"])) for body in receiver.bodies) == expected


# The whole output is announced once more at the end.
@pytest.mark.parametrize(("apart", "counts"), [(0, [1, 2, 3, 3]), (600, [1, 3])])
async def test_webhooks_for_new_tokens_keep_their_distance(sim, caller, receiver, until, apart, counts):
    sim.faults.progress_webhook_seconds = apart
    await caller.subscribe(receiver, ["output", "completed"], tokens=["a", "b", "c"], run_seconds=0.2)
    await until(lambda: len(receiver.bodies) > len(counts) and "succeeded" in (it["status"] for it in receiver.bodies))
    assert sorted(len(it["output"]) for it in receiver.bodies if it["status"] == "processing") == counts


async def test_the_body_is_the_prediction_in_about_1200_bytes(sim, caller, receiver, running):
    await sim.finish(running)
    assert receiver.bodies == [await caller.read(running)]
    assert receiver.bodies[0]["webhook"] == receiver.url
    assert 1100 < len(receiver.received[0].body) < 1300


async def test_a_big_webhook_comes_before_a_stale_reply(caller, receiver):
    reply = await caller.subscribe(receiver, webhook_before_reply=True, logs_bytes=500_000)
    [body] = receiver.bodies
    assert (reply["status"], body["status"], len(body["logs"])) == ("starting", "succeeded", 500_000)


async def test_only_terminal_deliveries_are_retried(sim, caller, receiver, until):
    receiver.statuses = [500, 0, 404]
    id = (await caller.subscribe(receiver, hold=True))["id"]
    await until(lambda: sim.deliveries)
    await sim.finish(id)
    await until(lambda: sim.deliveries[-1][2] == 200)
    attempts = [("processing", 500), ("succeeded", None), ("succeeded", 404), ("succeeded", 200)]
    assert [delivery[1:] for delivery in sim.deliveries] == attempts
    assert len(message_ids(receiver)) == 2


async def test_retries_are_bounded(sim, receiver, running, until, monkeypatch):
    monkeypatch.setattr(sender, "RETRY_SECONDS", (0, 0))
    receiver.statuses = [503] * 10
    await sim.finish(running)
    await until(lambda: len(sim.deliveries) >= 3)
    await sim.send_webhook(running, "processing")
    assert [delivery[1] for delivery in sim.deliveries] == ["succeeded"] * 3 + ["processing"]


async def test_a_redirect_is_not_followed(sim, receiver, running):
    receiver.statuses = [307]
    await sim.finish(running)
    assert sim.deliveries == [(running, "succeeded", 307)]


@pytest.mark.parametrize(
    ("fault", "statuses", "messages"),
    [
        ("missing_webhook", [], 0),
        ("duplicate_webhook", ["succeeded", "succeeded"], 1),
        ("repeat_terminal_webhook", ["succeeded", "succeeded"], 2),
        ("reordered_webhook", ["succeeded", "processing"], 2),
    ],
)
async def test_delivery_faults(sim, receiver, running, fault, statuses, messages):
    setattr(sim.faults, fault, True)
    await sim.finish(running)
    assert [body["status"] for body in receiver.bodies] == statuses
    assert len(message_ids(receiver)) == messages


async def test_a_late_webhook_comes_after_finish_returns(sim, running, until):
    sim.faults.update({"late_webhook": 1, "late_seconds": 0.05})
    await sim.finish(running)
    assert sim.deliveries == []
    await until(lambda: sim.deliveries)
    assert sim.deliveries == [(running, "succeeded", 200)]


async def test_an_invalid_webhook_is_signed_and_comes_in_addition(sim, caller, receiver):
    def is_prediction(body):
        try:
            return {"id", "status", "urls"} <= json.loads(body).keys()
        except (ValueError, AttributeError):
            return False

    sim.faults.invalid_webhook = 1
    for _ in range(12):
        await caller.subscribe(receiver, webhook_before_reply=True)
    assert [is_prediction(webhook.body) for webhook in receiver.received] == [True, False] * 12
    signer = Signer(sim.webhook_secret)
    for headers, body in receiver.received:
        signed = signer.headers(headers["webhook-id"], body, int(headers["webhook-timestamp"]))
        assert headers["webhook-signature"] == signed["webhook-signature"]


async def test_a_silent_finish_and_a_delivery_on_request(sim, caller, receiver, running):
    await sim.finish(running, "failed", webhook=False)
    assert await sim.send_webhook(running, "succeeded", logs="changed") == 200
    [body] = receiver.bodies
    assert (body["status"], body["logs"]) == ("succeeded", "changed")
    assert (await caller.get(body["output"][0])).status_code == 200
    assert sim.predictions[running].status == "failed"
