"""The pages of provider events that moved no job: dead letters, and events that match no job."""

import hashlib
from typing import Literal

from msgspec import Struct
from starlette.responses import Response

from jobrelay.console.context import Context
from jobrelay.console.filters import RowPaging
from jobrelay.console.forms import checked
from jobrelay.console.notices import Notice, unchanged, with_refusals
from jobrelay.console.templating import counted
from jobrelay.operations import triage
from jobrelay.operations.replay import Replayer, Selection
from jobrelay.schemas.requests import EventIds, JobRequest, Label, ProviderJobId
from jobrelay.schemas.views import EventsOutcome
from jobrelay.service.access import require_operator
from jobrelay.service.actions import by_caller
from jobrelay.service.browsing import PAGE


class Triage(Struct, frozen=True):
    verb: Literal["retry", "discard"]


class Adoption(Struct, frozen=True):
    provider: Label
    provider_job_id: ProviderJobId
    model: Label | None = None


def adoption_key(provider: str, provider_job_id: str) -> str:
    """Derive a key from a hash, because a provider's id may be longer than a key may be."""
    return "adopt-" + hashlib.sha256(f"{provider}:{provider_job_id}".encode()).hexdigest()[:16]


async def show_dead_letters(context: Context) -> Response:
    cursor = context.query(RowPaging).cursor
    letters = await context.browsing.dead_letters(context.caller, cursor)
    return await context.page("dead_letters", letters=letters, cursor=cursor)


async def triage_dead_letters(context: Context) -> Response:
    require_operator(context.caller, "retry or discard dead letters")
    services, ids, caller = context.services, _named_ids(context), context.caller
    if context.fields(Triage).verb == "discard":
        outcome = await triage.discard_letters(services.ledger.database, ids, by_caller(caller, "dead_letter.discard"))
        return context.done(_told("Discarded", "dead letter", outcome))
    replayer = Replayer(services.ledger, services.store, services.adapters, Selection())
    outcome = await triage.retry_letters(replayer, ids, by_caller(caller, "dead_letter.retry"))
    return context.done(_told("Applied", "dead letter", outcome))


async def show_unmatched(context: Context) -> Response:
    cursor = context.query(RowPaging).cursor
    events = await context.services.providers.unmatched(context.caller, cursor, PAGE)
    adapters = context.services.adapters
    return await context.page("unmatched", events=events, cursor=cursor, adapters=adapters, adoption_key=adoption_key)


async def discard_unmatched(context: Context) -> Response:
    require_operator(context.caller, "discard unmatched events")
    database, action = context.services.ledger.database, by_caller(context.caller, "unmatched.discard")
    outcome = await triage.discard_unmatched(database, _named_ids(context), action)
    return context.done(_told("Discarded", "event", outcome))


async def adopt(context: Context) -> Response:
    require_operator(context.caller, "adopt an unmatched event")
    wanted = context.fields(Adoption)
    request = JobRequest(provider=wanted.provider, provider_job_id=wanted.provider_job_id, model=wanted.model)
    key = adoption_key(wanted.provider, wanted.provider_job_id)
    created = await context.services.submission.create(context.caller, request, key)
    notice = Notice("You adopted the provider's job.") if created.is_new else unchanged("it was already this job")
    return context.done(notice, "jobs", created.job.row.job_id)


def _named_ids(context: Context) -> list[int]:
    return checked({"ids": context.form.getlist("id")}, EventIds).ids


def _told(verb: str, noun: str, outcome: EventsOutcome) -> Notice:
    left = {f"{noun} {it.id}": it.problem for it in outcome.kept}
    left |= {f"{noun} {it}": "It was gone already." for it in outcome.missing}
    return with_refusals(f"{verb} {counted(len(outcome.cleared), noun)}.", left)
