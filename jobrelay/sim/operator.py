"""Plays the operator: resolves reviews from the simulator's own records, as one would from a provider's dashboard."""

import asyncio
from contextlib import suppress

from jobrelay.client import ApiError, AsyncClient, calls
from jobrelay.schemas.views import Review
from jobrelay.sim.replicate import ReplicateSim

_UNCERTAIN = ("no_proof", "several_candidates")


async def resolve_from_records(client: AsyncClient, sim: ReplicateSim, resolved: list[str]) -> None:
    """Runs until it is cancelled, and adds to `resolved` the id of each review that it decides."""
    while True:
        for review in [review async for review in client.each(calls.reviews(limit=500))]:
            if review.reason in _UNCERTAIN:
                # A late webhook may settle it first.
                with suppress(ApiError):
                    await client.send(calls.resolve(review.review_id, *_decision(review, sim)))
                    resolved.append(review.review_id)
        await asyncio.sleep(0.25)


def _decision(review: Review, sim: ReplicateSim) -> tuple[str, str, str | None]:
    name = f"/{review.job_id}.{review.operation.attempt}."
    for prediction in sim.predictions.values():
        if name in (prediction.webhook or ""):
            return "bind", "the provider's records show this create", prediction.id
    return "resend", "the provider's records show no such create", None
