"""Routes for the provider events that moved no job: dead letters and unmatched events. All are for operators."""

from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from jobrelay.api.http import Limit, RowCursor, answer, body_of, caller_of
from jobrelay.api.openapi import route_docs
from jobrelay.ledger import browsing, dead_letters
from jobrelay.operations import triage
from jobrelay.operations.replay import Replayer, Selection
from jobrelay.schemas.requests import EventIds, UnmatchedRetry
from jobrelay.schemas.views import ApiKey, DeadLetter, EventsOutcome, Page, UnmatchedEvent
from jobrelay.service.access import require_operator
from jobrelay.service.actions import by_caller
from jobrelay.service.paging import page_of
from jobrelay.service.services import Services

router = APIRouter(prefix="/v1", tags=["operations"])


async def _for_operator(request: Request, what: str) -> tuple[Services, ApiKey]:
    services, caller = await caller_of(request)
    require_operator(caller, what)
    return services, caller


@router.get("/dead-letters", **route_docs(Page[DeadLetter]))
async def list_dead_letters(request: Request, cursor: RowCursor = None, limit: Limit = 50) -> Response:
    """Events that could not be applied, newest first, without their records."""
    services, _ = await _for_operator(request, "see dead letters")
    found = await browsing.newest_dead_letters(services.ledger.database, cursor, limit + 1, bytes_max=0)
    letters = [DeadLetter(it.id, it.created_at, it.job_id, it.problem) for it in found]
    return answer(page_of(letters, limit, lambda it: it.id))


@router.get("/dead-letters/{letter_id}", **route_docs(DeadLetter))
async def get_dead_letter(request: Request, letter_id: Annotated[int, Path(ge=1, lt=2**63)]) -> Response:
    services, _ = await _for_operator(request, "see dead letters")
    letter = await dead_letters.get(services.ledger.database, letter_id)
    return answer(DeadLetter(letter.id, letter.created_at, letter.job_id, letter.problem, letter.text))


@router.post("/dead-letters/retry", **route_docs(EventsOutcome, body=EventIds))
async def retry_dead_letters(request: Request) -> Response:
    """Read the letters with the server's adapters, and apply and remove those that work."""
    services, caller = await _for_operator(request, "retry dead letters")
    replayer = Replayer(services.ledger, services.store, services.adapters, Selection())
    ids = (await body_of(request, EventIds)).ids
    return answer(await triage.retry_letters(replayer, ids, by_caller(caller, "dead_letter.retry")))


@router.post("/dead-letters/discard", **route_docs(EventsOutcome, body=EventIds))
async def discard_dead_letters(request: Request) -> Response:
    """Give the letters up for good. No replay brings them back."""
    services, caller = await _for_operator(request, "discard dead letters")
    ids = (await body_of(request, EventIds)).ids
    return answer(await triage.discard_letters(services.ledger.database, ids, by_caller(caller, "dead_letter.discard")))


@router.get("/unmatched-events", **route_docs(Page[UnmatchedEvent]))
async def list_unmatched_events(request: Request, cursor: RowCursor = None, limit: Limit = 50) -> Response:
    """Verified webhooks that belong to no job, newest first."""
    services, caller = await caller_of(request)
    return answer(await services.providers.unmatched(caller, cursor, limit))


@router.post("/unmatched-events/retry", **route_docs(EventsOutcome, body=UnmatchedRetry))
async def retry_unmatched_events(request: Request) -> Response:
    """Apply the events whose job is known by now. With `adopt_into`, make that tenant a job for each other one."""
    services, caller = await _for_operator(request, "retry unmatched events")
    body = await body_of(request, UnmatchedRetry)
    return answer(
        await triage.retry_unmatched(services.ledger, body.ids, body.adopt_into, by_caller(caller, "unmatched.retry"))
    )


@router.post("/unmatched-events/discard", **route_docs(EventsOutcome, body=EventIds))
async def discard_unmatched_events(request: Request) -> Response:
    """Give the events up. No replay brings them back."""
    services, caller = await _for_operator(request, "discard unmatched events")
    ids = (await body_of(request, EventIds)).ids
    return answer(await triage.discard_unmatched(services.ledger.database, ids, by_caller(caller, "unmatched.discard")))
