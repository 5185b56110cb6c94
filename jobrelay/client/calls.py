"""Each request of the API, for `Client.send` and `AsyncClient.send`."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any, NotRequired, TypedDict, Unpack
from urllib.parse import quote

from msgspec import UNSET, Raw, UnsetType

from jobrelay.client.protocol import Call
from jobrelay.schemas.actions import LoggedAction
from jobrelay.schemas.bills import Period
from jobrelay.schemas.comparisons import Comparison
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.groups import Group
from jobrelay.schemas.states import EndState, IfUncertain
from jobrelay.schemas.usage import Budget, Dimension, Removal, Usage
from jobrelay.schemas.views import (
    Asset,
    Batch,
    BulkOutcome,
    CallbackSecret,
    DeadLetter,
    EventsOutcome,
    Export,
    Job,
    Link,
    LiveOutput,
    Page,
    ProviderAccount,
    Receipt,
    Review,
    ReviewPreview,
    Timeline,
    Token,
    UnmatchedEvent,
    WebhookUrl,
)


class SourceVersion(TypedDict):
    id: str
    version: int


class JobOptions(TypedDict, total=False):
    """A job needs a `key` or a `source`. The client never makes one up, since a made-up key dies with the caller."""

    key: str | None
    source: SourceVersion | None
    action: str | None
    metadata: Mapping[str, Any] | None
    deadline_seconds: float | None
    callback_url: str | None
    after: str | Sequence[str] | Mapping[str, Any] | None
    user: str | None
    group: str | None
    priority: int | None
    shadow_safe: bool | None
    if_uncertain: IfUncertain | None


class UploadGrant(TypedDict):
    bytes_max: int
    content_types: NotRequired[Sequence[str]]


class Grant(TypedDict, total=False):
    """One of `job_ids`, `group` and `user` to read jobs, or `upload`, with or without `user`, to upload a file."""

    job_ids: Sequence[str]
    group: str
    user: str
    upload: UploadGrant
    show: Sequence[str]
    expires_in_seconds: int


def segment(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E")


def scoped(filters: Mapping[str, Any]) -> Mapping[str, Any]:
    """A scope that is None would be left out of the request, which would then reach everyone's jobs."""
    if empty := [name for name in ("tenant", "user", "group", "source_id") if name in filters and not filters[name]]:
        raise JobrelayError(f"`{empty[0]}` is {filters[empty[0]]!r}. To mean all, leave it out.")
    return filters


def create(body: Any, key: str | None, wait_seconds: int = 0) -> Call[Job]:
    return Call("POST", "/v1/jobs", Job, body=body, key=key, wait_seconds=wait_seconds)


def submit(provider: str, model: str, input: Mapping[str, Any], **options: Unpack[JobOptions]) -> Call[Job]:
    return _submit({"provider": provider, "model": model, "input": input}, options)


def submit_to_route(route: str, input: Mapping[str, Any], **options: Unpack[JobOptions]) -> Call[Job]:
    return _submit({"route": route, "input": input}, options)


def _submit(body: dict[str, Any], options: JobOptions) -> Call[Job]:
    key = options.pop("key", None)
    return create(body | {name: value for name, value in options.items() if value is not None}, key)


def create_many(jobs: Sequence[Mapping[str, Any] | Raw]) -> Call[Batch]:
    """Each is the body of a create, with its `key` beside the other fields."""
    return Call("POST", "/v1/jobs/batch", Batch, body={"jobs": jobs})


def get(job_id: str, wait_seconds: int = 0, *, links: bool = False) -> Call[Job]:
    """With `links`, the URLs of its files need no key. `jobs` takes it too."""
    return Call("GET", f"/v1/jobs/{segment(job_id)}", Job, {"links": links or None}, wait_seconds=wait_seconds)


def steer(job_id: str, verb: str) -> Call[Job]:
    """`verb` is cancel, retry, poll or resend-callback."""
    return Call("POST", f"/v1/jobs/{segment(job_id)}/{verb}", Job)


def timeline(job_id: str) -> Call[Timeline]:
    return Call("GET", f"/v1/jobs/{segment(job_id)}/events", Timeline)


def live(job_id: str) -> Call[LiveOutput]:
    return Call("GET", f"/v1/jobs/{segment(job_id)}/live", LiveOutput)


def comparisons(**filters: Any) -> Call[Page[Comparison]]:
    return Call("GET", "/v1/comparisons", Page[Comparison], filters)


def current(source_id: str, action: str | None = None) -> Call[Job]:
    return Call("GET", f"/v1/sources/{segment(source_id)}/current", Job, {"action": action})


def jobs(**filters: Any) -> Call[Page[Job]]:
    return Call("GET", "/v1/jobs", Page[Job], scoped(filters))


def group(name: str, wait_seconds: int = 0) -> Call[Group]:
    return Call("GET", f"/v1/groups/{segment(name)}", Group, wait_seconds=wait_seconds)


def close_group(name: str, callback_url: str | None = None) -> Call[Group]:
    return Call("POST", f"/v1/groups/{segment(name)}/close", Group, body={"callback_url": callback_url})


def cancel_group(name: str) -> Call[Group]:
    return Call("POST", f"/v1/groups/{segment(name)}/cancel", Group, body={})


def budget(user: str) -> Call[Budget]:
    return Call("GET", f"/v1/users/{segment(user)}/budget", Budget)


def set_budget(user: str, amount: Decimal | str | int, period: Period = "month") -> Call[Budget]:
    body = {"amount": f"{amount:f}" if isinstance(amount, Decimal) else str(amount), "period": period}
    return Call("PUT", f"/v1/users/{segment(user)}/budget", Budget, body=body)


def remove_budget(user: str) -> Call[Removal]:
    return Call("DELETE", f"/v1/users/{segment(user)}/budget", Removal)


def usage(
    by: Sequence[Dimension] = (), since: date | str | None = None, until: date | str | None = None, **filters: Any
) -> Call[Usage]:
    return Call("GET", "/v1/usage", Usage, {"by": list(by), "since": since, "until": until, **scoped(filters)})


def export(cursor: str | None = None, **filters: Any) -> Call[Export]:
    return Call("GET", "/v1/export", Export, {"cursor": cursor, **filters})


def reviews(**filters: Any) -> Call[Page[Review]]:
    return Call("GET", "/v1/reviews", Page[Review], filters)


def review(review_id: str) -> Call[Review]:
    return Call("GET", f"/v1/reviews/{segment(review_id)}", Review)


def resolve(review_id: str, action: str, reason: str, provider_job_id: str | None = None) -> Call[Review]:
    body = {"action": action, "reason": reason, "provider_job_id": provider_job_id}
    return Call("POST", f"/v1/reviews/{segment(review_id)}/resolve", Review, body=body)


def preview_reviews(**filters: Any) -> Call[ReviewPreview]:
    return Call("GET", "/v1/reviews/preview", ReviewPreview, filters)


def resolve_many(
    review_ids: Sequence[str], action: str, reason: str, provider_job_ids: Mapping[str, str] | None = None
) -> Call[BulkOutcome]:
    body = {"action": action, "reason": reason, "review_ids": review_ids, "provider_job_ids": provider_job_ids or {}}
    return Call("POST", "/v1/reviews/resolve", BulkOutcome, body=body)


def providers() -> Call[Page[ProviderAccount]]:
    return Call("GET", "/v1/providers", Page[ProviderAccount])


def steer_provider(name: str, verb: str) -> Call[ProviderAccount]:
    """`verb` is pause or resume."""
    return Call("POST", f"/v1/providers/{segment(name)}/{verb}", ProviderAccount)


def webhook_url(
    provider: str, *, tenant: str | None = None, user: str | None = None, model: str | None = None
) -> Call[WebhookUrl]:
    query = {"tenant": tenant, "user": user, "model": model}
    return Call("GET", f"/v1/providers/{segment(provider)}/webhook-url", WebhookUrl, query)


def unmatched_events(**filters: Any) -> Call[Page[UnmatchedEvent]]:
    return Call("GET", "/v1/unmatched-events", Page[UnmatchedEvent], filters)


def retry_unmatched_events(ids: Sequence[int], adopt_into: str | None = None) -> Call[EventsOutcome]:
    return Call("POST", "/v1/unmatched-events/retry", EventsOutcome, body={"ids": ids, "adopt_into": adopt_into})


def discard_unmatched_events(ids: Sequence[int]) -> Call[EventsOutcome]:
    return Call("POST", "/v1/unmatched-events/discard", EventsOutcome, body={"ids": ids})


def dead_letters(**paging: Any) -> Call[Page[DeadLetter]]:
    return Call("GET", "/v1/dead-letters", Page[DeadLetter], paging)


def dead_letter(letter_id: int) -> Call[DeadLetter]:
    return Call("GET", f"/v1/dead-letters/{letter_id:d}", DeadLetter)


def retry_dead_letters(ids: Sequence[int]) -> Call[EventsOutcome]:
    return Call("POST", "/v1/dead-letters/retry", EventsOutcome, body={"ids": ids})


def discard_dead_letters(ids: Sequence[int]) -> Call[EventsOutcome]:
    return Call("POST", "/v1/dead-letters/discard", EventsOutcome, body={"ids": ids})


def actions(**filters: Any) -> Call[Page[LoggedAction]]:
    return Call("GET", "/v1/actions", Page[LoggedAction], filters)


def upload(key: str | None, name: str | None = None, user: str | None = None) -> Call[Asset]:
    return Call("POST", "/v1/files", Asset, query={"name": name, "user": user}, key=key)


def link(asset_id: str, expires_in_seconds: int = 3600) -> Call[Link]:
    return Call("POST", f"/v1/assets/{segment(asset_id)}/link", Link, body={"expires_in_seconds": expires_in_seconds})


def revoke_links(asset_id: str) -> Call[Asset]:
    return Call("DELETE", f"/v1/assets/{segment(asset_id)}/link", Asset)


def token(**grant: Unpack[Grant]) -> Call[Token]:
    return Call("POST", "/v1/tokens", Token, body=scoped(grant))


def erase_job(job_id: str) -> Call[Receipt]:
    return Call("DELETE", f"/v1/jobs/{segment(job_id)}", Receipt)


def erase(
    tenant: str | UnsetType = UNSET, source_id: str | UnsetType = UNSET, *, user: str | UnsetType = UNSET
) -> Call[Receipt]:
    """Erase a source's jobs or a user's data, by default in the key's own tenant, or else all that `tenant` has."""
    given = (("tenant", tenant), ("source_id", source_id), ("user", user))
    return Call("POST", "/v1/erasures", Receipt, body=scoped({name: it for name, it in given if it is not UNSET}))


def resend_callbacks(
    since: datetime,
    until: datetime | None = None,
    *,
    state: EndState | Sequence[EndState] | None = None,
    tenant: str | None = None,
    dry_run: bool = False,
) -> Call[Page[str]]:
    """For jobs that ended in this span. `each` goes through all the pages, and yields the jobs' ids."""
    span = {"since": since.isoformat(), "until": until and until.isoformat()}
    return Call(
        "POST", "/v1/callbacks/resend", Page[str], span | {"state": state, "tenant": tenant, "dry_run": dry_run}
    )


def callback_secret() -> Call[CallbackSecret]:
    return Call("GET", "/v1/callback-secret", CallbackSecret)


def rotate_callback_secret(from_generation: int) -> Call[CallbackSecret]:
    return Call("POST", "/v1/callback-secret/rotate", CallbackSecret, body={"from_generation": from_generation})


def erase_upload(asset_id: str) -> Call[Receipt]:
    return Call("DELETE", f"/v1/assets/{segment(asset_id)}", Receipt)
