"""From a latched end to a job whose files are ours, and the clearing of copies that were cut short."""

from jobrelay.schemas.facts import FilesCopied, HostNotAllowed, OutputLost, Swept
from jobrelay.schemas.records import JobError, Latch, Task
from jobrelay.schemas.rules.draft import Draft
from jobrelay.schemas.states import Source

# A worker that lost its lease may still write and then die unheard, so a sweep comes back, ever later.
SWEEP_AGAIN_SECONDS = (60, 3600, 86_400)


def _latch(job: Draft) -> Latch:
    if job.row.latch is None:
        raise RuntimeError(f"{job.row.job_id} has a copy task and no latched end")
    return job.row.latch


def claim(job: Draft, task: Task, lease_id: str) -> None:
    if task.lease_id:
        job.note("copy", "a copy's lease ran out; starting again")
        job.schedule("copy", job.now, task.tries + 1, "the last copy's lease ran out")
        task = job.tasks["copy"]
        review_if_stalled(job, "each copy's lease runs out")
    job.lease(task, lease_id)


def copied(job: Draft, fact: FilesCopied) -> None:
    task = job.held_by(fact.lease_id)
    if task is None:
        sweep_if_ended(job)
        return
    latch = _latch(job)
    job.row.output = fact.output
    job.assets = fact.assets
    detail = f"the provider reports {job.row.provider_status}; files stored: {len(fact.assets)}"
    if fact.is_unmapped:
        job.note("copy", "the route's output mapping finds nothing in this output, which keeps the provider's shape")
    job.end(latch.state, latch.source, detail, latch.error)
    if task.tries or fact.has_strays:
        sweep_if_ended(job)


def lost(job: Draft, fact: OutputLost) -> None:
    if job.held_by(fact.lease_id):
        give_up(job, "copy", fact.error)
    else:
        sweep_if_ended(job)


def give_up(job: Draft, source: Source, error: JobError) -> None:
    """End without the files. Only `completed` promises them, so any other end keeps its state."""
    latch = _latch(job)
    if latch.state == "completed":
        job.fail(source, error)
    else:
        job.end(latch.state, latch.source, f"its files were not kept: {error.message}", latch.error)
    sweep_if_ended(job)


def blocked(job: Draft, fact: HostNotAllowed) -> None:
    task = job.held_by(fact.lease_id)
    if task is None:
        sweep_if_ended(job)
        return
    job.open_review("host_not_allowed", "copy", fact.detail, None)
    job.retry_later(task, fact.detail)


def review_if_stalled(job: Draft, error: str) -> None:
    if (job.now - _latch(job).at).total_seconds() >= job.policy.timing.copy_stalled_seconds:
        job.open_review("stalled_copy", "copy", f"The files are still not copied. Trying goes on: {error}", None)


def sweep_if_ended(job: Draft) -> None:
    """Clear objects that the ledger does not name. An open job needs none yet: its end will ask."""
    if job.ended:
        job.schedule("sweep", job.now)


def swept(job: Draft, fact: Swept) -> None:
    task = job.held_by(fact.lease_id)
    if task is None:
        return
    if task.last_error:
        job.schedule("sweep", job.after(SWEEP_AGAIN_SECONDS[0]), 1)
    elif task.tries < len(SWEEP_AGAIN_SECONDS):
        job.schedule("sweep", job.after(SWEEP_AGAIN_SECONDS[task.tries]), task.tries + 1)
    else:
        job.drop("sweep")
