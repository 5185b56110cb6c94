"""What `jobrelay demo --keep` leaves for the console to show."""

import asyncio
import random
from contextlib import suppress

import httpx

from jobrelay.client import ApiError, AsyncClient
from jobrelay.sim.replicate import ReplicateSim

MODEL = "black-forest-labs/flux-schnell"
SUBJECTS = ("a lighthouse in fog", "a fox in snow", "a harbour at dawn", "a paper boat", "a night train")
# About an hour's worth, so that a forgotten demo does not fill the disk.
TRICKLE_JOBS = 3600
STAGING_SECONDS = 10
# The reply is lost, no webhook comes, and the provider's records do not say whose job is whose.
_BLIND = {"lost_create_reply": 1, "missing_webhook": 1, "echo_webhook": False}
_IN_THE_WAY = ("create_5xx", "create_429", "slow_create", "invalid_webhook")


async def stage_trouble(client: AsyncClient, sim: ReplicateSim, webhook_url: str) -> None:
    """Two reviews, an unmatched event, a dead letter, and a job that runs until it is canceled."""
    usual = {name: getattr(sim.faults, name) for name in (*_IN_THE_WAY, *_BLIND)}
    sim.faults.update(dict.fromkeys(usual, 0) | {"echo_webhook": True})
    # Another application of the same account, and a webhook that no adapter can read.
    async with httpx.AsyncClient(trust_env=False) as http:
        create = {"input": {"prompt": "not ours"}, "webhook": webhook_url, "webhook_events_filter": ["completed"]}
        url, authorization = f"{sim.base_url}/models/{MODEL}/predictions", f"Bearer {sim.api_key}"
        await http.post(url, json=create, headers={"authorization": authorization})
        unreadable = b'{"type": "account.notice", "message": "Maintenance on Sunday"}'
        await http.post(webhook_url, content=unreadable, headers=sim.webhook_headers(unreadable))
    await client.submit("replicate", MODEL, {"prompt": "a slow sunrise", "sim": {"hold": True}}, key="demo-endless")

    await _until(sim, "a slow sunrise", "processing", 1)
    await _until(sim, "not ours", "succeeded", 1)
    sim.faults.update(_BLIND)
    for key in ("demo-twin-1", "demo-twin-2"):
        await client.submit("replicate", MODEL, {"prompt": "two identical orders"}, key=key)
    await _until(sim, "two identical orders", "succeeded", 2)
    # The echo stays off, or the next lookup would find the proof.
    sim.faults.update(usual | {"echo_webhook": False})


async def _until(sim: ReplicateSim, prompt: str, status: str, count: int) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(STAGING_SECONDS):
            while sum((job.input.get("prompt"), job.status) == (prompt, status) for job in sim.jobs.values()) < count:
                await asyncio.sleep(0.05)


async def trickle(client: AsyncClient, seed: int) -> None:
    """About a job a second, by a route with a canary and a shadow, so that the charts and lists move."""
    dice = random.Random(seed)
    for number in range(TRICKLE_JOBS):
        script: dict[str, object] = {"run_seconds": round(dice.uniform(0.5, 4), 1), "file_bytes": 4096}
        if dice.random() < 0.06:
            script["status"] = "failed"
        job_input = {"prompt": f"{dice.choice(SUBJECTS)}, take {number}", "sim": script}
        with suppress(ApiError):
            await client.submit_to_route("image", job_input, key=f"order-{1000 + number}")
        await asyncio.sleep(dice.expovariate(1))
