"""What a provider said about one of its jobs, in our terms."""

from datetime import datetime
from typing import Literal

from msgspec import Raw, Struct, field

from jobrelay.schemas.states import State
from jobrelay.schemas.text import JsonText

SCHEMA_VERSION = 1
# This status is recorded for a job that its provider no longer knows.
FORGOTTEN = "(forgotten)"


class Observation(Struct, frozen=True, omit_defaults=True, gc=False):
    provider_job_id: str
    status: str
    state: State | None = None  # None for a status that the adapter does not know.
    model: str | None = None
    output: JsonText | None = None  # Only at an end.
    payload_key: str | None = None  # The store holds the payload, with an output too big for an event.
    expires_at: datetime | None = None  # The earliest that the provider may remove the output.
    output_removed: bool = False
    partial: bool = False  # It may lack something that a status read would show.
    error: str | None = None
    handle: str | None = None  # What the adapter needs, beside the id and the model, to reach the job again.
    metrics: JsonText | None = None  # What the job used, as an object with the provider's own names.
    cost: str | None = None  # A decimal amount in the installation's currency, if the provider itself states one.
    is_empty_success: bool = False  # We read a success with no result as `failed`. It may still be billed.
    logs: str | None = None  # The end of a failed job's logs.
    lacks_details: bool = False  # This end is certain, and a status read would add its usage or logs.
    output_chars: int = 0  # How far a running job's output and logs have grown.
    log_chars: int = 0
    unconfirmed: bool = False  # A write was answered, and what is read back does not show it.
    resources: tuple[str, ...] = ()  # The ids of what the job made in the account, which a later input could name.


class Adoption(Struct, frozen=True, omit_defaults=True, gc=False):
    """What the webhook URL of a job that someone else created says about it."""

    tenant: str | None = None
    user: str | None = None
    model: str | None = None  # Only where the provider's payload names none.
    metadata: JsonText | None = None


class Forward(Struct, frozen=True, omit_defaults=True, gc=False):
    """A whole webhook for `forward_url`. It is encrypted, because its query and body may hold secrets."""

    subject: str  # The provider's job id, or the digest for a webhook that names none.
    digest: str
    sealed: str | None = None  # None if it is in the store.


class ProviderEvent(Struct, kw_only=True, omit_defaults=True, gc=False):
    """A record of the `provider-events` topic. It has an observation, or the problem that prevented one."""

    schema_version: int
    provider: str
    source: Literal["webhook", "poll"]
    received_at: datetime
    job_id: str | None = None
    attempt: int | None = None
    echoed: bool = False  # The signed body, not only the URL, names the job.
    foreign: bool = False  # The body names a webhook URL that we did not make, or is about no job.
    observation: Observation | None = None
    problem: str | None = None
    adoption: Adoption | None = None
    forward: Forward | None = None
    # The raw payload, with our tokens scrubbed, is in exactly one of these.
    payload: Raw = field(default_factory=lambda: Raw(b"null"))
    payload_latin1: str | None = None  # Bytes that are not JSON, each as one character.
    payload_key: str | None = None
