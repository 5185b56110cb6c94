"""Routes for reviews, provider accounts, comparisons, erasure, callbacks and the action log."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import AwareDatetime

from jobrelay.api.http import (
    Limit,
    QueryLabel,
    RowCursor,
    Tenant,
    Text,
    answer,
    body_of,
    caller_of,
    choices,
    own_tenant,
)
from jobrelay.api.openapi import route_docs
from jobrelay.ledger.callbacks import EndFilter
from jobrelay.ledger.reads import ReviewFilter
from jobrelay.schemas.actions import ActionFilter, ActionName, LoggedAction
from jobrelay.schemas.comparisons import Comparison
from jobrelay.schemas.requests import BULK_REVIEWS_MAX, BulkDecision, ErasureRequest, ReviewDecision, RotationRequest
from jobrelay.schemas.states import EndState, ReviewReason
from jobrelay.schemas.views import (
    BulkOutcome,
    CallbackSecret,
    Page,
    ProviderAccount,
    Receipt,
    Review,
    ReviewPreview,
    WebhookUrl,
)
from jobrelay.service import callbacks
from jobrelay.service.access import require_writer

router = APIRouter(prefix="/v1", tags=["operations"])


async def _review_filter(
    reason: ReviewReason | None = None,
    provider: Text = None,
    since: Annotated[AwareDatetime | None, Query(description="Opened at this time or later.")] = None,
    until: Annotated[AwareDatetime | None, Query(description="Opened before this time.")] = None,
    tenant: Tenant = None,
) -> ReviewFilter:
    return ReviewFilter(tenant=tenant, reason=reason, provider=provider, since=since, until=until)


WantedReviews = Annotated[ReviewFilter, Depends(_review_filter)]


@router.get("/reviews", **route_docs(Page[Review]))
async def list_reviews(
    request: Request, wanted: WantedReviews, resolved: bool = False, cursor: Text = None, limit: Limit = 50
) -> Response:
    """Open reviews, oldest job first."""
    services, caller = await caller_of(request)
    return answer(await services.reviews.list_reviews(caller, wanted, resolved, cursor, limit))


@router.get("/reviews/preview", **route_docs(ReviewPreview))
async def preview_reviews(
    request: Request,
    wanted: WantedReviews,
    cursor: Text = None,
    limit: Annotated[int, Query(ge=1, le=BULK_REVIEWS_MAX)] = BULK_REVIEWS_MAX,
) -> Response:
    """The open reviews that match, and what each action would do to them. It changes nothing."""
    services, caller = await caller_of(request)
    return answer(await services.reviews.preview(caller, wanted, cursor, limit))


@router.post("/reviews/resolve", **route_docs(BulkOutcome, body=BulkDecision))
async def resolve_reviews(request: Request) -> Response:
    """Resolve the named reviews, and report those that cannot be. Sending it again changes nothing.

    Each `bind` reads the provider, so send a few dozen a call. It refuses a provider job that is bound to another job
    (`provider_job_taken`), does not fit this one (`provider_job_mismatch`), or fits another review too
    (`provider_job_ambiguous`). Check the last kind, and bind it alone.
    """
    services, caller = await caller_of(request)
    return answer(await services.reviews.resolve_many(caller, await body_of(request, BulkDecision)))


@router.get("/reviews/{review_id}", **route_docs(Review))
async def get_review(request: Request, review_id: str) -> Response:
    services, caller = await caller_of(request)
    return answer(await services.reviews.get(caller, review_id))


@router.post("/reviews/{review_id}/resolve", **route_docs(Review, body=ReviewDecision))
async def resolve_review(request: Request, review_id: str) -> Response:
    """Records the key that decided, and its reason. The same decision may be sent twice.

    If a provider has no list and echoes neither name nor input, `bind` cannot check that its job is the right one.
    """
    services, caller = await caller_of(request)
    return answer(await services.reviews.resolve(caller, review_id, await body_of(request, ReviewDecision)))


@router.get("/providers", **route_docs(Page[ProviderAccount]))
async def list_providers(request: Request) -> Response:
    services, caller = await caller_of(request)
    return answer(await services.providers.list_accounts(caller))


@router.post("/providers/{provider}/pause", **route_docs(ProviderAccount))
async def pause_provider(request: Request, provider: str) -> Response:
    """Stop this account's creates. Its jobs are kept, and those in flight go on."""
    services, caller = await caller_of(request)
    return answer(await services.providers.set_paused(caller, provider, paused=True))


@router.post("/providers/{provider}/resume", **route_docs(ProviderAccount))
async def resume_provider(request: Request, provider: str) -> Response:
    services, caller = await caller_of(request)
    return answer(await services.providers.set_paused(caller, provider, paused=False))


@router.get("/providers/{provider}/webhook-url", **route_docs(WebhookUrl))
async def get_webhook_url(
    request: Request, provider: str, tenant: Tenant = None, user: QueryLabel = None, model: QueryLabel = None
) -> Response:
    """A webhook URL for jobs that others create, which are then adopted for this tenant and user."""
    services, caller = await caller_of(request)
    return answer(services.providers.webhook_url(caller, provider, own_tenant(caller, tenant), user, model))


@router.get("/comparisons", **route_docs(Page[Comparison]))
async def compare_routes(
    request: Request, route: Text = None, since: AwareDatetime | None = None, tenant: Tenant = None
) -> Response:
    """Each route's canary arms and shadow pairs, over the jobs created in the last day or `since`."""
    services, caller = await caller_of(request)
    return answer(Page(await services.comparisons.compare(caller, route, since, tenant)))


@router.post("/erasures", **route_docs(Receipt, body=ErasureRequest))
async def erase(request: Request) -> Response:
    """Erase a tenant's or a source's jobs, some hundreds at a time. Repeat it while `has_more` is true."""
    services, caller = await caller_of(request)
    return answer(await services.erasure.erase_many(caller, await body_of(request, ErasureRequest)))


@router.post("/callbacks/resend", **route_docs(Page[str]))
async def resend_callbacks(
    request: Request,
    since: Annotated[AwareDatetime, Query(description="Jobs that ended at this time or later.")],
    until: Annotated[AwareDatetime | None, Query(description="Jobs that ended before this time.")] = None,
    state: Annotated[list[str] | None, Query(description="One end or several.")] = None,
    tenant: Tenant = None,
    dry_run: Annotated[bool, Query(description="List the jobs, and send nothing.")] = False,
    cursor: Text = None,
    limit: Limit = 500,
) -> Response:
    """Deliver one page of jobs' callbacks again, and list those jobs' ids. Repeat it with each `next_cursor`."""
    services, caller = await caller_of(request)
    wanted = EndFilter(since=since, until=until, tenant=tenant, states=choices("state", state, EndState) or None)
    return answer(await callbacks.resend_callbacks(services.ledger, caller, wanted, cursor, limit, dry_run=dry_run))


@router.get("/callback-secret", **route_docs(CallbackSecret))
async def get_callback_secret(request: Request, tenant: Tenant = None) -> Response:
    """The secret that signs this tenant's callbacks."""
    services, caller = await caller_of(request)
    require_writer(caller)
    return answer(await services.callback_secrets.current(own_tenant(caller, tenant)))


@router.post("/callback-secret/rotate", **route_docs(CallbackSecret, body=RotationRequest))
async def rotate_callback_secret(request: Request, tenant: Tenant = None) -> Response:
    """Make a new secret. For a day, callbacks carry a signature by the previous one too."""
    services, caller = await caller_of(request)
    tenant, generation = own_tenant(caller, tenant), (await body_of(request, RotationRequest)).from_generation
    await callbacks.rotate_secret(services.ledger, caller, tenant, generation)
    return answer(await services.callback_secrets.current(tenant))


@router.get("/actions", **route_docs(Page[LoggedAction]))
async def list_actions(
    request: Request,
    action: ActionName | None = None,
    subject: QueryLabel = None,
    key_id: QueryLabel = None,
    tenant: Tenant = None,
    since: AwareDatetime | None = None,
    until: AwareDatetime | None = None,
    cursor: RowCursor = None,
    limit: Limit = 50,
) -> Response:
    """Who did what, newest first. `subject` takes an id, or the name of an account, user, group or source."""
    services, caller = await caller_of(request)
    wanted = ActionFilter(action=action, subject=subject, key_id=key_id, tenant=tenant, since=since, until=until)
    return answer(await services.actions.list_actions(caller, wanted, cursor, limit))
