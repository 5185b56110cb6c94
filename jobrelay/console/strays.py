"""Events that moved no job: those that could not be applied, and those that belong to none."""

import hashlib
from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import Response

from jobrelay.console.visit import Visit, checked, go_to
from jobrelay.schemas.requests import JobRequest
from jobrelay.service.access import require_operator
from jobrelay.service.browsing import PAGE


class RowPaging(Struct, frozen=True):
    cursor: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None


def adoption_key(provider: str, provider_job_id: str) -> str:
    """A provider's id may be longer than a key."""
    return "adopt-" + hashlib.sha256(f"{provider}:{provider_job_id}".encode()).hexdigest()[:16]


async def show_dead_letters(visit: Visit) -> Response:
    cursor = visit.query(RowPaging).cursor
    letters = await visit.browsing.dead_letters(visit.caller, cursor)
    return await visit.page("dead_letters", letters=letters, cursor=cursor)


async def show_unmatched(visit: Visit) -> Response:
    cursor = visit.query(RowPaging).cursor
    events = await visit.services.providers.unmatched(visit.caller, cursor, PAGE)
    return await visit.page("unmatched", events=events, cursor=cursor, adoption_key=adoption_key)


async def adopt(visit: Visit) -> Response:
    require_operator(visit.caller, "adopt an unmatched event")
    provider, provider_job_id = visit.form.get("provider", ""), visit.form.get("provider_job_id", "")
    request = checked({"provider": provider, "provider_job_id": provider_job_id}, JobRequest)
    created = await visit.services.submission.create(visit.caller, request, adoption_key(provider, provider_job_id))
    return go_to("jobs", created.job.row.job_id, done="adopt")
