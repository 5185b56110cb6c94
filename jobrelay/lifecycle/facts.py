"""Everything that can happen to a job. Only `decide` turns these into changes.

A new fact joins `Report` or `Fact` at the end of this file. The type checker then asks for its rule in `decide`.
"""

from datetime import datetime

from msgspec import Struct

from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import AssetRow, Candidate, Copied, FileCopy, PublishedJob
from jobrelay.schemas.states import ErrorCode, ReviewAction, Source, State, TaskKind
from jobrelay.schemas.text import JsonText


class _OfJob(Struct, frozen=True, gc=False):
    job_id: str


class Claimed(_OfJob, frozen=True):
    """A worker asks for a due task. `decide` may settle the task itself instead of leasing it."""

    kind: TaskKind
    lease_id: str


class _OfLease(_OfJob, frozen=True):
    """A worker that has lost its lease may still report, so most rules check the lease first."""

    lease_id: str


class Postponed(_OfLease, frozen=True):
    """The task could not be done now."""

    error: str


class RuleFailed(_OfJob, frozen=True):
    """Applying `cause` raised, or made rows that the ledger refuses."""

    cause: "Fact"
    error: str


class CreateAccepted(_OfLease, frozen=True):
    attempt: int
    observation: Observation
    provider: str = ""


class CreateRefused(_OfLease, frozen=True):
    reason: str
    code: ErrorCode = "provider_rejected"


class CreateNotSent(_OfLease, frozen=True):
    reason: str
    account_held: bool = False  # The account's wait covers this job, so it needs no backoff of its own.
    by_provider: bool = False  # The fault is the provider's, so a fallback may help.
    quota: str | None = None


class CreateUncertain(_OfLease, frozen=True):
    reason: str


class AccountRefuses(_OfJob, frozen=True):
    """An unsent job waits behind its account's refusal of another job."""

    provider: str
    reason: str


class EarlierJobSeen(_OfLease, frozen=True):
    state: State | None  # None once it is erased.
    waited: bool
    earlier: str = ""  # Of several, the job or the group that has this state.
    results: tuple[str, ...] | None = None  # The jobs that completed, if all have and they are not too many.


class UserHasRoom(_OfJob, frozen=True):
    """A job that waited for its user's other jobs may go."""


class EarlierJobSuperseded(_OfLease, frozen=True):
    """The submitter found this out just before the send, and sent nothing."""

    earlier_job_id: str


class Finding(Struct, frozen=True):
    """What a lookup learned about one attempt."""

    attempt: int
    proofs: tuple[Observation, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    false_leads: tuple[Candidate, ...] = ()
    missing_leads: tuple[str, ...] = ()  # The provider answers 404 for these ids, which may be only for a moment.
    error: str | None = None
    has_list: bool = True
    is_absent: bool = False  # The provider's list covers the time of the send, and holds nothing like it.
    uncertain_since: datetime | None = None  # The create's, when the search began. A recovery changes it.
    is_outage: bool = False  # The provider is failing, so its records may show more later.


class LookedUp(_OfLease, frozen=True):
    findings: tuple[Finding, ...]


class Observed(_OfJob, frozen=True):
    observation: Observation
    source: Source
    attempt: int | None = None
    echoed: bool = False
    provider: str = ""  # The account that it came from, where that may not be the job's.


class Replayed(Observed, frozen=True, kw_only=True):
    """An event from the log, as today's adapter reads it."""

    output_changed: bool = False  # The adapter of the time read the same end with another output.
    logged_output: JsonText | None = None  # The output that it read.
    is_recovery: bool = False  # It only brings the ledger up to date, and judges no end.


class Polled(_OfLease, frozen=True):
    """A status read is over. What it read travels through Kafka; this only sets the next one."""

    observation: Observation | None
    error: str | None = None
    is_missing: bool = False  # The provider answered that it does not know the job.
    progress: float | None = None  # From 0 to 1, if the provider shows it.
    was_followed: bool = False  # The worker has followed the job's status stream from that read until now.


class Awaited(_OfJob, frozen=True):
    """A caller is waiting for the job's end, and counts as waiting for this long."""

    seconds: float


class PollRequested(_OfJob, frozen=True):
    pass


class CancelRequested(_OfJob, frozen=True):
    pass


class CancelAnswered(_OfLease, frozen=True):
    """The provider took the cancel and described the job, or refused it."""

    attempt: int
    observation: Observation | None
    refusal: str | None = None


class FilesStored(_OfLease, frozen=True):
    """These files are in the store. The copy goes on, under the same lease."""

    files: tuple[FileCopy, ...]


class FilesCopied(_OfLease, frozen=True):
    """Every file has been tried."""

    copied: Copied
    has_orphans: bool = False  # It began objects that `copied` does not name.
    is_unmapped: bool = False  # The route's mapping found nothing in the output.
    details: Observation | None = None  # A status read of an end that lacked its usage or logs.


class Swept(_OfLease, frozen=True):
    pass


class CallbackAnswered(_OfLease, frozen=True):
    outcome: str
    delivered: bool
    retry_after_seconds: float | None = None
    is_final: bool = False


class ProgressSent(_OfLease, frozen=True):
    """A progress webhook was tried. Like Replicate, we repeat only the last webhook."""

    was_start: bool


class CallbackRequested(_OfJob, frozen=True):
    pass


class FilesExpired(_OfJob, frozen=True):
    """The retention of its files is over."""


class Erased(_OfJob, frozen=True):
    source: Source


class Recovered(_OfJob, frozen=True):
    """A state change that was published, and that a restored ledger may lack."""

    row: PublishedJob
    state: State
    assets: tuple[AssetRow, ...] | None  # None if they were too many for an event.
    handle: str | None = None
    borrowed: bool = False


class MayHaveBeenSent(_OfJob, frozen=True):
    """The ledger was restored, so its word that this job is unsent no longer counts."""


class Displaced(_OfJob, frozen=True):
    """A recovery has brought back the job that first had this job's key."""

    first_job_id: str


class Corrected(_OfJob, frozen=True):
    """A job was made that takes the place of this one, whose end was misread."""

    correction_id: str


class Superseded(_OfJob, frozen=True):
    by_version: int
    may_have_been_sent: bool = False


class KeyReused(_OfJob, frozen=True):
    request_hash: str


class ReviewResolved(_OfJob, frozen=True):
    review_id: str
    action: ReviewAction
    by: str
    reason: str
    observation: Observation | None = None  # For `bind`: a status read of the chosen provider job.
    corrected_job_id: str | None = None


_OfCreate = CreateAccepted | CreateRefused | CreateNotSent | CreateUncertain | EarlierJobSeen | EarlierJobSuperseded
_OfFiles = FilesStored | FilesCopied | Swept
_OfReplay = Replayed | Corrected | Recovered | MayHaveBeenSent | Displaced
_OfTracking = Observed | Awaited
_OfCaller = PollRequested | CancelRequested | CallbackRequested | ReviewResolved | Superseded | KeyReused | Erased
Report = _OfCreate | _OfFiles | LookedUp | Polled | CancelAnswered | CallbackAnswered | ProgressSent | Postponed
Fact = Report | _OfCaller | _OfTracking | Claimed | AccountRefuses | UserHasRoom | RuleFailed | FilesExpired | _OfReplay
