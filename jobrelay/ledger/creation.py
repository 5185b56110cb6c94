"""Records new jobs, and marks the lower versions of their source as superseded.

A key is unique in the table, so of two requests that race with one key, one inserts and the other finds its job.
"""

from msgspec import Struct
from msgspec.structs import replace

from jobrelay.ledger import actions
from jobrelay.ledger.batch import JobBatch, as_json
from jobrelay.ledger.database import Transaction
from jobrelay.lifecycle.decide import adopt, begin
from jobrelay.lifecycle.draft import Changes
from jobrelay.lifecycle.facts import Corrected, Erased, KeyReused, Superseded
from jobrelay.schemas.actions import Action
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import JobRecord, JobRow
from jobrelay.schemas.states import Source
from jobrelay.schemas.text import JsonText

Key = tuple[str, str, str]


class NewJob(Struct, frozen=True, gc=False):
    """A job to send has an input. One to adopt has what the provider said of it."""

    row: JobRow
    input: JsonText | None = None
    adopted: Observation | None = None
    source: Source = "api"
    action: Action | None = None

    @property
    def may_pay(self) -> bool:
        """A correction has an input only for its own retry."""
        return self.input is not None and self.row.key_kind != "correction"


class Created(Struct, frozen=True, gc=False):
    """`job` is the one that holds the key. Its request hash tells whether it is the same request."""

    job: JobRecord
    is_new: bool


def key_of(row: JobRow) -> Key:
    return row.tenant, row.key_kind, row.request_key


async def create_jobs(batch: JobBatch, jobs: list[NewJob], also_lock: frozenset[str] = frozenset()) -> list[Created]:
    """Takes its locks in a fixed order: sources, keys, then existing jobs, `also_lock` among them."""
    transaction = batch.transaction
    await transaction.start()
    first_by_key: dict[Key, NewJob] = {}
    for job in jobs:
        first_by_key.setdefault(key_of(job.row), job)
    begun = {key: _begin(batch, job) for key, job in first_by_key.items()}
    rows = [changes.job.row for changes in begun.values()]
    versioned = as_json([row for row in rows if row.source_id is not None])
    has_versions = versioned != "[]"
    if has_versions:
        transaction.run("lock_sources", jobs=versioned)

    inserted = await _insert(transaction, rows)
    holders = {key_of(row): row.job_id for row in rows if row.job_id in inserted}
    originals = {key: begun[key].job.row.retry_of or begun[key].job.row.shadow_of for key in holders}
    if repeats := [row for row in rows if row.job_id not in inserted]:
        for tenant, kind, key_text, job_id in await transaction.rows("jobs_by_key", jobs=as_json(repeats)):
            holders[tenant, kind, key_text] = job_id
    if len(holders) < len(rows):
        raise Unavailable("jobrelay is halted until an operator runs `jobrelay recover`")
    superseded = await transaction.rows("newly_superseded", jobs=versioned) if has_versions else []

    existing = {*holders.values(), *(job_id for job_id, _ in superseded), *filter(None, originals.values())}
    await batch.lock((existing | also_lock) - inserted)
    for key, original_id in originals.items():
        # An erasure that committed after the caller read the original could not see this job.
        is_erased = original_id in batch.jobs and batch.jobs[original_id].row.erased_at
        batch.add_inserted(begun[key].job.row, None if is_erased else first_by_key[key].input)
        batch.take(begun[key])
        actions.record(transaction, first_by_key[key].action)
        if is_erased:
            batch.apply(Erased(holders[key], first_by_key[key].source))
        elif original_id and begun[key].job.row.key_kind == "correction":
            batch.apply(Corrected(original_id, holders[key]))
    for job_id, highest in superseded:
        if job_id in batch.jobs:  # It may have been reduced just now.
            batch.apply(Superseded(job_id, highest))
    created = []
    for job in jobs:
        holder = batch.jobs.get(holder_id := holders[key_of(job.row)])
        if holder is None:  # It has been reduced, and answers as any erased job does.
            holder = JobRecord(replace(job.row, job_id=holder_id, erased_at=transaction.now))
        elif holder.row.request_hash != job.row.request_hash:
            holder = batch.apply(KeyReused(holder.row.job_id, job.row.request_hash))
        created.append(Created(holder, is_new=holder.row.job_id == job.row.job_id))
    return created


async def _insert(transaction: Transaction, rows: list[JobRow]) -> set[str]:
    """Return the ids of those whose keys were free. A reduced job's key is known for sure only after the insert."""
    is_free: dict[str, bool] = dict(await transaction.rows("insert_jobs", jobs=as_json(rows)))
    if not all(is_free.values()):
        transaction.run("take_back_jobs", job_ids=[job_id for job_id in is_free if not is_free[job_id]])
    return set(filter(is_free.get, is_free))


def _begin(batch: JobBatch, job: NewJob) -> Changes:
    row = replace(job.row, created_at=batch.transaction.now)
    policy = batch.policy_of(row.provider)
    return adopt(row, job.adopted, job.source, policy) if job.adopted else begin(row, policy)
