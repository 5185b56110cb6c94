"""Turns the ledger's records into the views that callers and subscribers see."""

import re
from collections.abc import Mapping

from msgspec import Raw

from jobrelay.schemas.bills import Billing, money
from jobrelay.schemas.file_names import safe_name
from jobrelay.schemas.names import ULID_PATTERN
from jobrelay.schemas.records import PARKED, AssetRow, JobRecord, Operation, ReviewRow
from jobrelay.schemas.requests import SourceVersion
from jobrelay.schemas.states import BLOCKING, REVIEW_ACTIONS, TaskKind
from jobrelay.schemas.views import Asset, Cost, Job, JobOperation, Review, Waiting, WaitingOn

_STORED_LINK = re.compile(f'"(/v1/assets/(ast_{ULID_PATTERN}))"')
# An output that is stored as a file has an origin in its links.
_ANY_LINK = re.compile(rf'"(?:https?://[^"\s]{{1,300}}?)?/v1/assets/(ast_{ULID_PATTERN})"')
_WAITS: tuple[tuple[TaskKind, WaitingOn], ...] = (
    ("copy", "files"),
    ("after", "earlier_job"),
    ("submit", "submit"),
    ("poll", "provider"),
    ("lookup", "lookup"),
)


def asset_path(asset_id: str) -> str:
    """The ledger keeps links without their origin, so they follow a change of `public_url`."""
    return f"/v1/assets/{asset_id}"


def file_name(asset: AssetRow) -> str:
    return asset.name or safe_name(None, asset.content_type, asset.asset_id)


def render_asset(asset: AssetRow, api_url: str) -> Asset:
    url = api_url + asset_path(asset.asset_id)
    return Asset(asset.asset_id, url, asset.key, asset.content_type, asset.size, asset.sha256, file_name(asset))


def render_job(job: JobRecord, api_url: str) -> Job:
    row, billing = job.row, job.row.billing
    output, output_url, assets = row.output or "null", None, []
    for asset in job.assets:
        if asset.position is None:
            output_url = api_url + asset_path(asset.asset_id)
        else:
            assets.append(render_asset(asset, api_url))
    if assets:
        output = absolute_links(output, {asset.asset_id for asset in assets}, api_url)
    has_source = row.source_id is not None and row.source_version is not None
    return Job(
        job_id=row.job_id,
        tenant=row.tenant,
        state=row.state,
        attempt=row.attempt,
        provider=row.provider,
        model=row.model,
        provider_job_id=row.provider_job_id,
        provider_status=row.provider_status,
        request_key=row.request_key,
        source=SourceVersion(row.source_id or "", row.source_version or 0) if has_source else None,
        action=row.action,
        superseded=row.superseded,
        metadata=Raw(row.metadata),
        output=Raw(output),
        output_url=output_url,
        output_assets=assets,
        error=row.error,
        waiting=None if row.finished_at else _waiting(job),
        retry_of=row.retry_of,
        cancel_requested=row.cancel_requested,
        deadline_at=row.deadline_at,
        created_at=row.created_at,
        finished_at=row.finished_at,
        erased_at=row.erased_at,
        route=row.route,
        after=row.after,
        shadow_of=row.shadow_of,
        files_lost=row.files_lost or (),
        links_left=row.links_left or (),
        logs=row.logs,
        user=row.user,
        group=row.group,
        priority=row.priority or 0,
        usage=_usage(job),
        cost=_cost(billing) if billing else None,
        budget_left=money(billing.budget_left) if billing and billing.budget_left is not None else None,
        corrects=row.retry_of if row.key_kind == "correction" else None,
        corrected_by=row.corrected_by,
        after_jobs=row.after_all.jobs if row.after_all else (),
        after_group=row.after_all.group if row.after_all else None,
    )


def _usage(job: JobRecord) -> Raw | None:
    """A job that takes an earlier job's result has used nothing itself."""
    row = job.row
    is_borrowed = row.retry_of and (create := job.create(row.attempt)) and create.borrowed
    return Raw(row.latch.metrics) if row.latch and row.latch.metrics and not is_borrowed else None


def _cost(billing: Billing) -> Cost | None:
    return None if billing.cost is None else Cost(money(billing.cost), billing.currency, billing.basis)


def absolute_links(output: str, asset_ids: set[str], api_url: str) -> str:
    return _STORED_LINK.sub(lambda link: f'"{api_url}{link[1]}"' if link[2] in asset_ids else link[0], output)


def relinked(output: str, links: Mapping[str, str]) -> str:
    """Put each asset's entry in `links` in place of its URL."""
    return _ANY_LINK.sub(lambda found: f'"{links[found[1]]}"' if found[1] in links else found[0], output)


def _waiting(job: JobRecord) -> Waiting:
    task, on = next(((task, on) for kind, on in _WAITS if (task := job.task(kind))), (None, None))
    if on == "provider" and job.row.cancel_requested and (cancel := job.task("cancel")):
        task, on = cancel, "cancel"
    next_try_at = task.due_at if task and not task.lease_id and task.lane != PARKED else None
    review = next((item for item in job.reviews if item.resolution is None and item.reason in BLOCKING), None)
    if review or task is None or on is None:
        return Waiting("review", next_try_at, f"{review.review_id}: {review.detail}" if review else None)
    if on == "lookup" and not any(operation.uncertain_since for operation in job.operations):
        on = "create_reply"
    return Waiting(on, next_try_at, job.row.rule_error or task.last_error)


def render_operation(operation: Operation) -> JobOperation:
    uncertain = operation.uncertain_since is not None
    return JobOperation(
        operation.kind,
        operation.attempt,
        operation.state,
        uncertain,
        operation.resource_id,
        operation.sent_at,
    )


def render_review(job: JobRecord, review: ReviewRow, *, for_operator: bool) -> Review:
    create = next(op for op in job.operations if op.kind == "create" and op.attempt == review.attempt)
    return Review(
        review_id=review.review_id,
        job_id=review.job_id,
        tenant=review.tenant,
        provider=job.row.provider,
        reason=review.reason,
        detail=review.detail,
        operation=render_operation(create),
        # Tenants may share an account, so a candidate may be another tenant's provider job.
        candidates=list(review.candidates) if for_operator else None,
        actions=[] if review.resolution else list(REVIEW_ACTIONS[review.reason]),
        recommended=review.recommended,
        opened_at=review.opened_at,
        resolution=review.resolution,
    )
