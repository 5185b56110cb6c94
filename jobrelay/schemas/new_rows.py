"""The row with which a job begins, and the refusals for a key that already has its job."""

from datetime import UTC, datetime

from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.identity import DEFAULT_ACTION, UNKNOWN_MODEL, request_hash, request_key
from jobrelay.schemas.names import new_id
from jobrelay.schemas.records import INHERITED, AfterAll, JobRow, KeyKind, WebhookFilter
from jobrelay.schemas.requests import AfterGroup, JobRequest, complete_request
from jobrelay.schemas.text import JsonText


def requested_row(tenant: str, request: JobRequest, key_header: str | None) -> tuple[JobRow, JsonText | None]:
    """Check a request, and return its row and its input. A request to adopt has no input."""
    job_input, metadata = complete_request(request)
    key_kind, key = request_key(request, key_header)
    row = JobRow(
        job_id=new_id("job"),
        tenant=tenant,
        key_kind=key_kind,
        request_key=key,
        request_hash=request_hash(request),
        provider=request.provider or "",
        model=request.model or UNKNOWN_MODEL,
        created_at=datetime.now(UTC),
        source_id=request.source.id if request.source else None,
        source_version=request.source.version if request.source else None,
        action=request.action or DEFAULT_ACTION,
        metadata=metadata,
        deadline_seconds=request.deadline_seconds,
        callback_url=request.callback_url,
        route=request.route,
        after=request.after if isinstance(request.after, str) else None,
        after_all=_after_all(request),
        user=request.user,
        group=request.group,
        priority=request.priority or None,
        if_uncertain=request.if_uncertain,
    )
    return row, job_input


def _after_all(request: JobRequest) -> AfterAll | None:
    if isinstance(request.after, AfterGroup):
        return AfterAll(group=request.after.group, allow_failures=request.after.allow_failures)
    return AfterAll(tuple(request.after)) if isinstance(request.after, list) else None


def successor_row(old: JobRow, kind: KeyKind) -> JobRow:
    return JobRow(
        job_id=new_id("job"),
        key_kind=kind,
        request_key=f"{kind}:{old.job_id}",
        created_at=datetime.now(UTC),
        retry_of=old.job_id,
        webhook=old.webhook and WebhookFilter(old.webhook.events),
        **{name: getattr(old, name) for name in INHERITED},
    )


def erased(job_id: str) -> Refusal:
    return Refusal(410, "job_erased", f"{job_id} was erased. Its key stays used, so that no retry pays again.")


def check_same_request(holder: JobRow, new: JobRow) -> None:
    """`holder` is the job that has the new row's key."""
    if holder.erased_at:
        raise erased(holder.job_id)
    if holder.request_hash != new.request_hash:
        detail = f"This key belongs to {holder.job_id}, which was made from another request."
        raise Refusal(409, "key_conflict", detail)
