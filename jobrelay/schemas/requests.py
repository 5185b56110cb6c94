"""The bodies that callers send."""

from typing import Annotated

from msgspec import Meta, Raw, Struct, field

from jobrelay.schemas.names import PROVIDER_JOB_ID_PATTERN
from jobrelay.schemas.states import ReviewAction

METADATA_BYTES_MAX = 16 * 1024
YEAR_SECONDS = 365 * 86_400

Label = Annotated[str, Meta(min_length=1, max_length=255, pattern=r"^[^\x00-\x1f\x7f]*$(?!\n)")]
ProviderJobId = Annotated[str, Meta(pattern=f"^{PROVIDER_JOB_ID_PATTERN}$(?!\\n)")]


class SourceVersion(Struct, frozen=True, forbid_unknown_fields=True):
    """The thing that a job is made from, and which version of it."""

    id: Label
    version: Annotated[int, Meta(ge=0, le=2**63 - 1)]


class JobRequest(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Either `model` and `input`, to create a provider job, or `provider_job_id`, to adopt one."""

    provider: Label
    model: Label | None = None
    input: Annotated[Raw, Meta(extra_json_schema={"type": "object"})] = field(default_factory=Raw)
    provider_job_id: ProviderJobId | None = None
    source: SourceVersion | None = None
    action: Label | None = None
    metadata: Annotated[Raw, Meta(extra_json_schema={"type": ["object", "null"]})] = field(default_factory=Raw)
    deadline_seconds: Annotated[float, Meta(gt=0, le=YEAR_SECONDS)] | None = None


class ReviewDecision(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    action: ReviewAction
    reason: Annotated[str, Meta(min_length=1, max_length=2000, pattern=r"^[^\x00]*$")]
    provider_job_id: ProviderJobId | None = None
