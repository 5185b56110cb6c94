"""Everything that can happen to a job. Only `decide` turns these into changes."""

from msgspec import Struct

from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import AssetRow, Candidate, Copied, FileCopy, PublishedJob
from jobrelay.schemas.states import ErrorCode, ReviewAction, Source, State, TaskKind


class Fact(Struct, frozen=True, gc=False):
    job_id: str


class Claimed(Fact, frozen=True):
    """A worker asks for a due task. `decide` may settle the task itself instead of leasing it."""

    kind: TaskKind
    lease_id: str


class Report(Fact, frozen=True):
    """A fact from the holder of a lease."""

    lease_id: str


class Postponed(Report, frozen=True):
    """The task could not be done now."""

    error: str


class RuleFailed(Fact, frozen=True):
    """Applying `cause` raised, or made rows that the ledger refuses."""

    cause: Fact
    error: str


class CreateAccepted(Report, frozen=True):
    attempt: int
    observation: Observation


class CreateRefused(Report, frozen=True):
    reason: str
    code: ErrorCode = "provider_rejected"


class CreateNotSent(Report, frozen=True):
    reason: str
    account_held: bool = False  # The account's wait covers this job, so it needs no backoff of its own.
    by_provider: bool = False  # Rather than a fault of ours, which another target would not mend.


class CreateUncertain(Report, frozen=True):
    reason: str


class AccountRefuses(Fact, frozen=True):
    """An unsent job waits behind its account's refusal of another job."""

    provider: str
    reason: str


class EarlierJobSeen(Report, frozen=True):
    state: State | None  # None once it is erased.
    waited: bool


class EarlierJobSuperseded(Report, frozen=True):
    """Found just before the send, which was not made."""

    earlier_job_id: str


class Finding(Struct, frozen=True):
    """What a lookup learned about one attempt."""

    attempt: int
    proofs: tuple[Observation, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    false_leads: tuple[Candidate, ...] = ()
    error: str | None = None
    has_list: bool = True


class LookedUp(Report, frozen=True):
    findings: tuple[Finding, ...]


class Observed(Fact, frozen=True):
    observation: Observation
    source: Source
    attempt: int | None = None
    echoed: bool = False


class Replayed(Observed, frozen=True):
    """An event from the log, as today's adapter reads it."""

    output_changed: bool = False  # The adapter of the time read the same end with another output.


class Polled(Report, frozen=True):
    """A status read is over. What it read travels through Kafka; this only sets the next one."""

    observation: Observation | None
    error: str | None = None
    is_missing: bool = False  # The provider answered that it does not know the job.


class PollRequested(Fact, frozen=True):
    pass


class CancelRequested(Fact, frozen=True):
    pass


class CancelAnswered(Report, frozen=True):
    """The provider took the cancel and described the job, or refused it."""

    attempt: int
    observation: Observation | None
    refusal: str | None = None


class FilesStored(Report, frozen=True):
    """These files are in the store. The copy goes on, under the same lease."""

    files: tuple[FileCopy, ...]


class FilesCopied(Report, frozen=True):
    """Every file has been tried."""

    copied: Copied
    has_strays: bool = False  # It began objects that `copied` does not name.
    is_unmapped: bool = False  # The route's mapping found nothing in the output.


class Swept(Report, frozen=True):
    pass


class CallbackAnswered(Report, frozen=True):
    outcome: str
    delivered: bool
    retry_after_seconds: float | None = None
    is_final: bool = False


class ProgressSent(Report, frozen=True):
    """Tried once, as Replicate does with all but the last webhook."""

    was_start: bool


class CallbackRequested(Fact, frozen=True):
    pass


class Erased(Fact, frozen=True):
    source: Source
    by: str


class Recovered(Fact, frozen=True):
    """A state change that was published, and that a restored ledger may lack."""

    row: PublishedJob
    state: State
    assets: tuple[AssetRow, ...] | None  # None if they were too many for an event.
    handle: str | None = None
    borrowed: bool = False


class MayHaveBeenSent(Fact, frozen=True):
    """The ledger was restored, so its word that this job is unsent no longer counts."""


class Superseded(Fact, frozen=True):
    by_version: int
    may_have_been_sent: bool = False


class KeyReused(Fact, frozen=True):
    request_hash: str


class ReviewResolved(Fact, frozen=True):
    review_id: str
    action: ReviewAction
    by: str
    reason: str
    observation: Observation | None = None  # For `bind`: a status read of the chosen provider job.
    corrected_job_id: str | None = None
