"""What `jobrelay demo --keep` leaves for the console to show."""

import asyncio
import itertools
import random
from contextlib import suppress

import httpx

from jobrelay.cli.demo_settings import MODEL, ROUTE
from jobrelay.client import ApiError, AsyncClient
from jobrelay.schemas.requests import YEAR_SECONDS
from jobrelay.sim.replicate import ReplicateSim

SUBJECTS = ("a lighthouse in fog", "a fox in snow", "a harbour at dawn", "a paper boat", "a night train")
USERS = ("user-17", "user-42", "user-88", "user-203")
# After about an hour's worth the trickle slows down, so that a forgotten demo does not fill the disk.
BRISK_JOBS, SLOW_GAP_SECONDS = 3600, 20
CALM_SECONDS, OUTAGE_SECONDS = 100, 20
STAGING_SECONDS = 10
# The reply is lost, no webhook comes, and the provider's records do not say whose job is whose.
_BLIND = {"lost_create_reply": 1, "missing_webhook": 1, "echo_webhook": False}
# None of these can open another review. The echo stays off, or the next lookup would settle the staged ones.
_HARMLESS = {"lost_create_reply": 0, "missing_webhook": 0.2, "duplicate_webhook": 0.3, "reordered_webhook": 0.2}


async def stage_trouble(client: AsyncClient, sim: ReplicateSim, webhook_url: str) -> None:
    """Two reviews, an unmatched event, a dead letter, and a job that runs until it is canceled. None expires."""

    async def stage(key: str, model: str, job_input: dict[str, object]) -> None:
        await client.submit("replicate", model, job_input, key=key, user=USERS[0], deadline_seconds=YEAR_SECONDS)

    for user in USERS[:2]:
        await client.set_budget(user, 10, "day")
    # Another application of the same account, and a webhook that no adapter can read.
    async with httpx.AsyncClient(trust_env=False) as http:
        create = {"input": {"prompt": "not ours"}, "webhook": webhook_url, "webhook_events_filter": ["completed"]}
        url, authorization = f"{sim.base_url}/models/{MODEL}/predictions", f"Bearer {sim.api_key}"
        await http.post(url, json=create, headers={"authorization": authorization})
        unreadable = b'{"type": "account.notice", "message": "Maintenance on Sunday"}'
        await http.post(webhook_url, content=unreadable, headers=sim.webhook_headers(unreadable))
    await stage("demo-endless", "acme/video", {"prompt": "a slow sunrise", "sim": {"hold": True}})

    await _until(sim, "a slow sunrise", "processing", 1)
    await _until(sim, "not ours", "succeeded", 1)
    sim.faults.update(_BLIND)
    for key in ("demo-twin-1", "demo-twin-2"):
        await stage(key, "acme/portrait", {"prompt": "two identical orders"})
    await _until(sim, "two identical orders", "succeeded", 2)
    sim.faults.update(_HARMLESS)


async def _until(sim: ReplicateSim, prompt: str, status: str, count: int) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(STAGING_SECONDS):
            while sum((job.input.get("prompt"), job.status) == (prompt, status) for job in sim.jobs.values()) < count:
                await asyncio.sleep(0.05)


async def keep_busy(client: AsyncClient, sim: ReplicateSim, seed: int) -> None:
    await asyncio.gather(_trickle(client, random.Random(seed)), _fail_now_and_then(sim))


async def _trickle(client: AsyncClient, dice: random.Random) -> None:
    """About a job a second, so that the charts and lists move. Most go by the route, and some to a model that fails."""
    for number in itertools.count():
        is_upscale, key, user = dice.random() < 0.15, f"order-{1000 + number}", dice.choice(USERS)
        status = "failed" if dice.random() < (0.6 if is_upscale else 0.02) else "succeeded"
        script = {"run_seconds": round(dice.uniform(0.5, 4), 1), "file_bytes": 4096, "status": status}
        job_input = {"prompt": f"{dice.choice(SUBJECTS)}, take {number}", "sim": script}
        with suppress(ApiError):  # A budget may be used up.
            if is_upscale:
                await client.submit("fal", "acme/upscaler", job_input, key=key, user=user)
            else:
                await client.submit_to_route(ROUTE, job_input, key=key, user=user, shadow_safe=True)
        await asyncio.sleep(dice.expovariate(1) if number < BRISK_JOBS else SLOW_GAP_SECONDS)


async def _fail_now_and_then(sim: ReplicateSim) -> None:
    while True:
        await asyncio.sleep(CALM_SECONDS)
        sim.faults.outage = 503
        await asyncio.sleep(OUTAGE_SECONDS)
        sim.faults.outage = None
