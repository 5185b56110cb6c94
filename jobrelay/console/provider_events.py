"""The pages of provider events that moved no job: dead letters, and events that match no job."""

import hashlib
from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import Response

from jobrelay.console.context import Context, checked, go_to
from jobrelay.schemas.requests import JobRequest
from jobrelay.service.access import require_operator
from jobrelay.service.browsing import PAGE


class RowPaging(Struct, frozen=True):
    cursor: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None


def adoption_key(provider: str, provider_job_id: str) -> str:
    """Derive a key from a hash, because a provider's id may be longer than a key may be."""
    return "adopt-" + hashlib.sha256(f"{provider}:{provider_job_id}".encode()).hexdigest()[:16]


async def show_dead_letters(context: Context) -> Response:
    cursor = context.query(RowPaging).cursor
    letters = await context.browsing.dead_letters(context.caller, cursor)
    return await context.page("dead_letters", letters=letters, cursor=cursor)


async def show_unmatched(context: Context) -> Response:
    cursor = context.query(RowPaging).cursor
    events = await context.services.providers.unmatched(context.caller, cursor, PAGE)
    return await context.page("unmatched", events=events, cursor=cursor, adoption_key=adoption_key)


async def adopt(context: Context) -> Response:
    require_operator(context.caller, "adopt an unmatched event")
    provider, provider_job_id = context.form.get("provider", ""), context.form.get("provider_job_id", "")
    request = checked({"provider": provider, "provider_job_id": provider_job_id}, JobRequest)
    created = await context.services.submission.create(context.caller, request, adoption_key(provider, provider_job_id))
    return go_to("jobs", created.job.row.job_id, done="adopt")
