"""From a latched end to a job whose files are ours.

Each file is recorded and settled by itself, so none costs another. The job ends when no file is worth another try,
and says which were lost. Only the holder of the copy's lease can record a file.
"""

from datetime import datetime

from msgspec.structs import replace

from jobrelay.lifecycle.draft import Draft
from jobrelay.lifecycle.facts import FilesCopied, FilesStored, Swept
from jobrelay.lifecycle.rules import billing, sending
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import Copied, FileCopy, JobError, Latch, LostFile, Task
from jobrelay.schemas.states import Source

# A worker that lost its lease may still write and then die unheard, so a sweep comes back, ever later.
SWEEP_AGAIN_SECONDS = (60, 3600, 86_400)
# A job names this many of its lost files, and of the links that it left.
LISTED_MAX = 100
# A cancel gives up a file only after this many earlier tries, since a stall of ours can put two tries far apart.
TRIES_BEFORE_CANCEL = 3


def _latch(job: Draft) -> Latch:
    if job.row.latch is None:
        raise RuntimeError(f"{job.row.job_id} has a copy task and no latched end")
    return job.row.latch


def claim(job: Draft, task: Task, lease_id: str) -> None:
    if task.lease_id:
        job.note("copy", "a copy's lease ran out; going on from the files that it recorded")
        job.schedule("copy", job.now, task.tries + 1, "the last copy's lease ran out")
        task = job.tasks["copy"]
        review_if_stalled(job, "each copy's lease runs out")
    job.lease(task, lease_id)


def stored(job: Draft, fact: FilesStored) -> None:
    if job.held_by(fact.lease_id):
        so_far = job.row.copied or Copied()
        files = {file.path: file for file in (*so_far.files, *fact.files)}
        job.row.copied = replace(so_far, files=tuple(files.values()))


def copied(job: Draft, fact: FilesCopied) -> None:
    task = job.held_by(fact.lease_id)
    if task is None:
        sweep_if_ended(job)
        return
    if fact.details:
        _add_details(job, fact.details)
    is_first_try = job.row.copied is None and not task.tries
    earlier = {file.path: file for file in job.row.copied.files} if job.row.copied else {}
    files = tuple(_timed(job, file, earlier.get(file.path)) if file.trouble else file for file in fact.copied.files)
    job.row.copied = replace(fact.copied, files=files)
    if waiting := [file for file in files if _is_worth_trying(job, file, task.read_at or job.now)]:
        _try_again(job, task, waiting)
    elif sending.is_refetching(job) and (fact.copied.has_no_output or any(map(_is_gone, files))):
        sending.pay_again(job, "copy")
    else:
        if fact.is_unmapped:
            job.note("copy", "the route's mapping finds nothing in this output, which keeps the provider's shape")
        finish(job, "copy")
        if not is_first_try or fact.has_orphans or job.row.attempt > 1:
            sweep_if_ended(job)


def _add_details(job: Draft, seen: Observation) -> None:
    latch = _latch(job)
    job.row.latch = replace(latch, lacks_details=False)
    if seen.state == latch.state:
        job.row.latch, job.row.logs = replace(job.row.latch, metrics=seen.metrics), seen.logs
        billing.observe(job, job.row.attempt, seen, is_read=True)


def _timed(job: Draft, file: FileCopy, earlier: FileCopy | None) -> FileCopy:
    """Time counts from the file's own first failure, and not at all while the fault is ours."""
    if file.trouble == "unstored":
        return file
    missing_since = (earlier and earlier.missing_since) or job.now
    return replace(
        file,
        failing_since=(earlier and earlier.failing_since) or job.now,
        missing_since=missing_since if file.trouble == "missing" else None,
    )


def _is_worth_trying(job: Draft, file: FileCopy, tried_at: datetime) -> bool:
    """The try's start counts, since an outage can hold its report back for longer than the file was missing."""

    def is_within(seconds: float, since: datetime | None) -> bool:
        return since is None or (tried_at - since).total_seconds() < seconds

    if file.is_settled:
        return False
    timing = job.policy.timing
    # A link that may be no file at all does not hold its job for long.
    seconds_max = timing.missing_grace_seconds if file.link else timing.download_retry_seconds
    return is_within(timing.missing_grace_seconds, file.missing_since) and is_within(seconds_max, file.failing_since)


def _is_gone(file: FileCopy) -> bool:
    return file.trouble in ("missing", "gone") and file.link is None and not file.is_incidental


def _try_again(job: Draft, task: Task, waiting: list[FileCopy]) -> None:
    if job.row.cancel_requested and task.tries >= TRIES_BEFORE_CANCEL:
        failing_by = job.after(-job.policy.timing.end_grace_seconds)
        if all(file.failing_since and file.failing_since <= failing_by for file in waiting):
            give_up(job, "cancel", None)
            return
    job.retry_later(task, waiting[0].detail)
    if blocked := next((file for file in waiting if file.trouble == "blocked"), None):
        job.open_review("host_not_allowed", "copy", blocked.detail, None)
    else:
        review_if_stalled(job, waiting[0].detail)


def finish(job: Draft, source: Source, cause: JobError | None = None) -> None:
    """End with the files that are stored. The others are lost, to `cause` if it is given."""
    row, latch, copied = job.row, _latch(job), job.row.copied or Copied()
    unkept = [file for file in copied.files if file.asset is None]
    kept = len(copied.files) - len(unkept)
    lost = [file for file in unkept if file.link is None]
    links = tuple(dict.fromkeys((*(file.link for file in unkept if file.link), *copied.links_left)))
    row.output, job.assets = copied.output, copied.assets
    row.files_lost, row.links_left = tuple(map(_as_lost, lost[:LISTED_MAX])) or None, links[:LISTED_MAX] or None
    if source == "copy" and not copied.has_no_output:
        billing.count_files(job, kept + len(lost))
    counts = f"files stored: {kept}"
    counts += f", lost: {len(lost)}" if lost else ""
    counts += "; some links were left as they were" if links else ""
    # `completed` promises a result to use. Any other end of the provider's keeps its state and its own error.
    needed = next((_as_lost(file) for file in lost if not file.is_incidental), None)
    if latch.state == "completed" and (copied.has_no_output or (needed and not kept) or source == "review"):
        error = cause or (needed and JobError(needed.code, needed.message))
        if source == "cancel":
            job.end("canceled", source, "canceled while its files could not be copied")
        else:
            job.fail(source, error or JobError("output_expired", "The provider no longer has the output."))
    else:
        job.end(latch.state, latch.source, f"the provider reports {row.provider_status}; {counts}", latch.error)
    if lost or source != "copy":
        row.latch = latch  # With the provider's own links, so that a retry can fetch before it pays.


def _as_lost(file: FileCopy) -> LostFile:
    return LostFile(
        file.path, "output_rejected" if file.trouble in ("refused", "blocked") else "output_expired", file.detail
    )


def give_up(job: Draft, source: Source, cause: JobError | None) -> None:
    """Stop trying, although a worker may be at it."""
    finish(job, source, cause)
    sweep_if_ended(job)


def review_if_stalled(job: Draft, error: str) -> None:
    if (job.now - _latch(job).at).total_seconds() >= job.policy.timing.copy_stalled_seconds:
        job.open_review("stalled_copy", "copy", f"The files are still not copied. Trying goes on: {error}", None)


def sweep_if_ended(job: Draft) -> None:
    """Clear objects that the ledger does not name. While the job is open, each new try of its copy does that."""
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
