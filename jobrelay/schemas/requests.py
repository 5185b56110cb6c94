"""The bodies that callers send."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, ValidationError, field, json

from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import JOB_ID_PATTERN, NAME_PATTERN, PROVIDER_JOB_ID_PATTERN, TYPE_PATTERN
from jobrelay.schemas.states import IfUncertain, ReviewAction
from jobrelay.schemas.text import JsonText, json_text

METADATA_BYTES_MAX = 16 * 1024
BULK_REVIEWS_MAX = 10_000
BULK_EVENTS_MAX = 1000
BATCH_JOBS_MAX = EARLIER_JOBS_MAX = 1000
PRIORITY_MAX = 1_000_000
YEAR_SECONDS = 365 * 86_400

# In Python, `$` also matches before a last line break, and `(?!\n)` rules that out.
Label = Annotated[str, Meta(min_length=1, max_length=255, pattern=r"^[^\x00-\x1f\x7f]*$(?!\n)")]
ProviderJobId = Annotated[str, Meta(pattern=f"^{PROVIDER_JOB_ID_PATTERN}$(?!\\n)")]
JobId = Annotated[str, Meta(pattern=f"^{JOB_ID_PATTERN}$(?!\\n)")]
TenantName = Annotated[str, Meta(pattern=f"^{NAME_PATTERN}$(?!\\n)")]
CallbackUrl = Annotated[str, Meta(max_length=2000, pattern=r"^https?://[!-~]+$(?!\n)")]
Reason = Annotated[str, Meta(min_length=1, max_length=2000, pattern=r"^[^\x00]*$")]


def _null() -> Raw:
    return Raw(b"null")


class SourceVersion(Struct, frozen=True, forbid_unknown_fields=True):
    """The thing that a job is made from, and which version of it."""

    id: Label
    version: Annotated[int, Meta(ge=0, le=2**63 - 1)]


class AfterGroup(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A closed group. With `allow_failures`, one completed job of it is enough."""

    group: Label
    allow_failures: bool = False


class JobRequest(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """`input` with `provider` and `model`, or with `route`, creates a provider job. `provider_job_id` adopts one."""

    provider: Label | None = None
    route: Label | None = None
    model: Label | None = None
    input: Annotated[Raw, Meta(extra_json_schema={"type": "object"})] = field(default_factory=_null)
    provider_job_id: ProviderJobId | None = None
    source: SourceVersion | None = None
    action: Label | None = None
    metadata: Annotated[Raw, Meta(extra_json_schema={"type": ["object", "null"]})] = field(default_factory=_null)
    deadline_seconds: Annotated[float, Meta(gt=0, le=YEAR_SECONDS)] | None = None
    callback_url: CallbackUrl | None = None
    after: JobId | Annotated[list[JobId], Meta(min_length=1, max_length=EARLIER_JOBS_MAX)] | AfterGroup | None = None
    shadow_safe: bool | None = None
    if_uncertain: IfUncertain | None = None
    user: Label | None = None
    group: Label | None = None
    priority: Annotated[int, Meta(ge=-PRIORITY_MAX, le=PRIORITY_MAX)] = 0


class KeyedJobRequest(JobRequest, kw_only=True):
    """A create, with the key that it would otherwise have in its Idempotency-Key header."""

    key: str | None = None

    def without_key(self) -> JobRequest:
        return JobRequest(**{name: getattr(self, name) for name in JobRequest.__struct_fields__})


class BatchRequest(Struct, forbid_unknown_fields=True):
    jobs: Annotated[list[KeyedJobRequest], Meta(max_length=BATCH_JOBS_MAX)]


def complete_request(request: JobRequest) -> tuple[JsonText | None, JsonText]:
    """Check what the types cannot, and return the input and the metadata."""
    job_input, metadata = _object(request.input, "input"), _object(request.metadata, "metadata") or "{}"
    if len(metadata.encode()) > METADATA_BYTES_MAX:
        raise _invalid(f"`metadata` is over {METADATA_BYTES_MAX} bytes.")
    try:
        json.decode(metadata)  # It comes back in every answer and event, which clients must be able to read.
    except ValidationError:
        raise _invalid("`metadata` holds a number that is out of range. Send it as text.") from None
    if request.provider_job_id and job_input is not None:
        raise _invalid("Send `input` to create a provider job, or `provider_job_id` to adopt one, not both.")
    if request.route and (request.provider or request.model or request.provider_job_id):
        raise _invalid("A `route` chooses the provider and the model, so send neither, nor `provider_job_id`.")
    if request.provider_job_id and request.after:
        raise _invalid("An adopted job has already been sent, so it cannot come `after` another.")
    if not request.route and request.provider is None:
        raise _invalid("`provider` is missing. Send it with `model`, or send `route`.")
    if not request.route and not request.provider_job_id and request.model is None:
        raise _invalid("`model` is missing.")
    if not request.provider_job_id and job_input is None:
        raise _invalid("`input` is missing.")
    return job_input, metadata


def _object(raw: Raw, name: str) -> JsonText | None:
    text = json_text(raw)
    if text != "null" and not text.startswith("{"):
        raise _invalid(f"`{name}` must be a JSON object.")
    return None if text == "null" else text


def _invalid(detail: str) -> Refusal:
    return Refusal(400, "invalid_request", detail)


class ReviewDecision(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    action: ReviewAction
    reason: Reason
    provider_job_id: ProviderJobId | None = None


class BulkDecision(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """One decision for the reviews that a preview named. `bind` also takes the preview's `provider_job_ids`."""

    action: ReviewAction
    reason: Reason
    review_ids: Annotated[list[Label], Meta(max_length=BULK_REVIEWS_MAX)]
    provider_job_ids: dict[str, ProviderJobId] = field(default_factory=dict)


class EventIds(Struct, forbid_unknown_fields=True):
    ids: Annotated[list[Annotated[int, Meta(ge=1, le=2**53)]], Meta(max_length=BULK_EVENTS_MAX)]


class UnmatchedRetry(EventIds, forbid_unknown_fields=True):
    adopt_into: TenantName | None = None


class LinkRequest(Struct, forbid_unknown_fields=True):
    expires_in_seconds: Annotated[int, Meta(ge=1, le=YEAR_SECONDS)] = 3600


# What a token's holder is shown only on request.
Detail = Literal["metadata", "cost", "model", "errors", "logs"]
TypePattern = Annotated[str, Meta(max_length=100, pattern=f"^(?:{TYPE_PATTERN})$(?!\\n)")]


class UploadGrant(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The bounds of one upload. A type is such as `image/png` or `image/*`."""

    bytes_max: Annotated[int, Meta(ge=1)]
    content_types: Annotated[list[TypePattern], Meta(min_length=1, max_length=32)] | None = None


class TokenRequest(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """One of `job_ids`, `group` and `user` to read jobs, or `upload`, with or without `user`, to upload a file.

    `show` reveals more of a job. `cost` includes `usage`, `model` includes `provider` and `route`, `errors` are the
    messages in `error` and `files_lost`, and `logs` are the live logs.
    """

    # A token holds its ids, and must fit in a header.
    job_ids: Annotated[list[JobId], Meta(min_length=1, max_length=100)] | None = None
    group: Label | None = None
    user: Label | None = None
    upload: UploadGrant | None = None
    show: Annotated[tuple[Detail, ...], Meta(max_length=20)] = ()
    expires_in_seconds: Annotated[int, Meta(ge=1, le=86_400)] = 900

    def __post_init__(self) -> None:
        if sum(map(bool, (self.job_ids, self.group, self.user or self.upload))) != 1:
            raise ValueError(
                "A token needs exactly one of `job_ids`, `group`, `user` and `upload`, which may have a `user`"
            )
        if self.upload and self.show:
            raise ValueError("`show` is for tokens that read jobs")


class ErasureRequest(Struct, forbid_unknown_fields=True):
    """All of a tenant's jobs and uploads, or only those of a source or a user. A null scope is refused."""

    tenant: TenantName | UnsetType = UNSET
    source_id: Label | UnsetType = UNSET
    user: Label | UnsetType = UNSET

    def __post_init__(self) -> None:
        if not (self.tenant or self.source_id or self.user):
            raise ValueError("Name a `user` or a `source_id`, or to erase all that it has, the `tenant`")


class RotationRequest(Struct, forbid_unknown_fields=True):
    """Naming the generation to leave makes a repeated request harmless."""

    from_generation: Annotated[int, Meta(ge=1, lt=2**31 - 1)]
