"""What commands that call the API have in common."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

from jobrelay.client import ApiError, Client, Job, calls
from jobrelay.client.protocol import Call
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.views import Page

Item = TypeVar("Item")

RETRY_SECONDS = 3
PAGE_MAX = 500


def connect() -> Client:
    return Client(retry_seconds=RETRY_SECONDS)


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def listed(call: Call[Page[Item]], limit: int) -> Iterator[Item]:
    paged = replace(call, query={**call.query, "limit": min(limit or PAGE_MAX, PAGE_MAX)})
    return islice(connect().each(paged), limit or None)


def find_job(client: Client, any_id: str) -> Job:
    """Find a job by our id or by the provider's."""
    try:
        return client.get(any_id)
    except ApiError as error:
        if error.status != 404:
            raise
    found = client.send(calls.jobs(provider_job_id=any_id)).items
    if len(found) > 1:
        raise JobrelayError(f"Several accounts have this id. Name one job: {', '.join(job.job_id for job in found)}.")
    if not found:
        raise JobrelayError(f"No job has the id or provider id {any_id!r}.")
    return found[0]
