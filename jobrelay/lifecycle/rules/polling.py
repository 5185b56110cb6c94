"""When to read a job's status next, and what its end teaches about its model.

Reads back off as a job ages. Once a model's run times are known, they go where its end is likely instead. Progress and
a waiting caller bring a read forward, and the account's limit pushes it back.
"""

from datetime import datetime, timedelta
from random import Random
from zlib import crc32

from msgspec.structs import replace

from jobrelay.lifecycle.draft import Draft
from jobrelay.lifecycle.facts import Polled
from jobrelay.lifecycle.run_times import RunTimes
from jobrelay.schemas.backoff import jitter
from jobrelay.schemas.records import Task
from jobrelay.schemas.states import Source

# A read comes after this share of the time that a job has run, or has overrun.
BACKOFF_SHARE = 0.25
WEBHOOK_SLOWDOWN = 2
# Replicate's SDK reads every half second, and so lags by a quarter. We aim at under half of that lag, with under half
# of those reads. These are the mean lag, and the mean time between a job's reads.
LAG_SECONDS = 0.11
GAP_SECONDS = 1.2
# Where a model is too erratic or too new for that, a caller who waits gets as many reads as it takes to beat the SDK.
AWAITED_LAG_SECONDS = 0.16
AWAITED_SECONDS = 0.35
# An awaited job may fail long before its model's usual time.
AWAITED_SECONDS_MAX = 5
# A job that nobody waits for gets about this many reads at most, however long its model takes.
READS_MAX = 60
# One job in this many keeps the backoff's reads as well. Nothing else would show that a model has become faster.
SCOUT_EVERY = 16
# A webhook is overdue once this share of a model's jobs would have ended, and this share of the first wait is over.
USUAL_SHARE = 0.95
WEBHOOK_GRACE_SHARE = 0.3
# A progress bar may stick just short of its end, so it asks for no wait below this share of the job's age.
PROGRESS_WAIT_SHARE_MIN = 0.02
CROWDED_SECONDS_MAX = 900
# Beside webhooks, only the read that follows a hint is close enough to the end to learn from.
HINT_SECONDS = 2


def schedule(job: Draft, tries: int, error: str | None = None, *, due_at: datetime | None = None) -> None:
    """Without `due_at`, the wait is the plain backoff."""
    timing, deadline_at, old = job.policy.timing, job.row.deadline_at, job.tasks.get("poll")
    due_at = due_at or job.after(_backoff(job, _age(job, job.now), tries))
    if deadline_at and (tries == 0 or not job.overdue):
        due_at = min(due_at, deadline_at) if job.policy.can_read else deadline_at
    elif job.overdue and error:
        due_at = min(due_at, job.after(timing.end_grace_seconds / 4))
    job.schedule("poll", due_at, tries, error)
    if old:
        job.tasks["poll"] = replace(job.tasks["poll"], open_at=old.open_at, read_at=old.read_at)
    if job.row.is_awaited(job.now):
        job.tasks["poll"] = replace(job.tasks["poll"], is_awaited=True)


def start(job: Draft) -> None:
    schedule(job, 0, due_at=_next_read(job, job.now, 0))


def found_open(job: Draft, task: Task, fact: Polled) -> None:
    read_at = task.read_at or job.now
    job.tasks["poll"] = replace(task, open_at=job.now if fact.was_followed else read_at)
    if fact.was_followed:
        # A stream that closes at once must not set off one read after another.
        due_at = max(job.now, read_at + timedelta(seconds=AWAITED_SECONDS / 2))
    else:
        due_at = _next_read(job, read_at, task.tries + 1, fact.progress)
    schedule(job, task.tries + 1, due_at=due_at)


def hinted(job: Draft) -> None:
    """The provider has just said that something happened, so an end that the next read finds is fresh."""
    job.make_due("poll")
    job.tasks["poll"] = replace(job.tasks["poll"], open_at=job.now)


def awaited(job: Draft, seconds: float) -> None:
    if job.ended:
        return
    job.row.awaited_until = job.after(seconds)
    if task := job.tasks.get("poll"):
        due_at = task.due_at
        if task.lease_id is None and task.last_error is None:
            due_at = min(due_at, _next_read(job, task.open_at or job.now, task.tries))
        job.tasks["poll"] = replace(task, due_at=due_at, is_awaited=True)


def learn(job: Draft, source: Source) -> None:
    """Note how long the job took. A read only shows that it ended since the read before.

    The time is drawn from that span by the model's own curve. The span's end would teach a model that it is as slow as
    our reads are rare, and its middle that it is erratic.
    """
    task = job.tasks.get("poll")
    if task is None or job.create.sent_at is None or job.create.borrowed:
        return
    if source == "webhook":
        job.row.run_seconds = round(_age(job, job.now), 3)
    elif source == "poll" and task.read_at:
        span = _age(job, min(task.open_at or job.create.sent_at, task.read_at)), _age(job, task.read_at)
        if job.policy.has_webhooks and span[1] - span[0] > HINT_SECONDS:
            return
        chance, known = Random(job.row.job_id), _run_times(job)
        seconds = chance.uniform(*span)
        if known:
            low, high = known.share_by(span[0]), 1 if span[1] > known.seconds[-1] else known.share_by(span[1])
            if (share := chance.uniform(low, high)) < known.shares[-1]:
                seconds = known.age_at(share)
        job.row.run_seconds = round(seconds, 3)


def _next_read(job: Draft, open_at: datetime, tries: int, progress: float | None = None) -> datetime:
    """For a job that was last known to be open at `open_at`."""
    age = _age(job, open_at)
    wait = _beside_webhooks(job, age, tries) if job.policy.has_webhooks else _alone(job, age, tries, progress)
    return max(job.now, open_at + timedelta(seconds=wait))


def _beside_webhooks(job: Draft, age: float, tries: int) -> float:
    wait = _backoff(job, age, tries)
    if known := _run_times(job):
        grace = job.policy.timing.poll_first_with_webhooks_seconds * WEBHOOK_GRACE_SHARE
        return min(wait, _after_usual(job, age, known.age_at(USUAL_SHARE), grace))
    return wait


def _alone(job: Draft, age: float, tries: int, progress: float | None) -> float:
    outlook, known, is_awaited = job.policy.outlook, _run_times(job), job.row.is_awaited(job.now)
    # A longer `poll_first_seconds` than the default asks for fewer reads of every kind.
    scale = max(1, job.policy.timing.poll_first_seconds)
    pace = max(AWAITED_SECONDS * scale, outlook.awaited_gap_seconds)
    wait = _longest(job)
    if known:
        gap = max(GAP_SECONDS * scale, known.mean / READS_MAX, outlook.gap_seconds)
        # These are counted without the half of a read that, on average, comes after the end.
        reads = max(0.5, min(known.spread / (LAG_SECONDS * scale), known.mean / gap))
        if is_awaited:
            reads = max(reads, min(known.spread / (AWAITED_LAG_SECONDS * scale), known.mean / pace))
        lag = known.spread / reads
        likely = known.worth_waiting(age, price=lag / (reads + 0.5) * jitter(tries, job.row.job_id))
        wait = min(wait, likely, _after_usual(job, age, known.seconds[-1], max(lag, LAG_SECONDS * scale)))
    if known is None or crc32(job.row.job_id.encode()) % SCOUT_EVERY == 0:
        wait = min(wait, _backoff(job, age, tries))
    if is_awaited:
        is_on_time = known is not None and age < known.seconds[-1]
        wait = min(wait, max(pace, AWAITED_SECONDS_MAX * scale) if is_on_time else pace)
    if progress:
        half_of_rest = age * max((1 - progress) / progress / 2, PROGRESS_WAIT_SHARE_MIN)
        wait = min(wait, max(half_of_rest, AWAITED_SECONDS * scale, outlook.gap_seconds))
    return wait


def _backoff(job: Draft, age: float, tries: int) -> float:
    """In a crowded account the waits double, until they fit its limit."""
    policy = job.policy
    first, share = policy.timing.poll_first_seconds, BACKOFF_SHARE
    if policy.has_webhooks:
        first, share = policy.timing.poll_first_with_webhooks_seconds, share * WEBHOOK_SLOWDOWN
    wait = max(first, age * share, min(age, policy.outlook.gap_seconds)) if tries else first
    return min(wait, _longest(job)) * jitter(tries, job.row.job_id)


def _after_usual(job: Draft, age: float, usual: float, grace: float) -> float:
    """One read comes `grace` after the usual end, and the backoff starts again from there."""
    late = age - usual
    return grace - late if late < 0 else max(grace, late * BACKOFF_SHARE, min(age, job.policy.outlook.gap_seconds))


def _longest(job: Draft) -> float:
    """A crowded account may exceed the setting, but not by so much that a result expires."""
    policy = job.policy
    longest = policy.timing.poll_interval_seconds_max * (WEBHOOK_SLOWDOWN if policy.has_webhooks else 1)
    safe = min(CROWDED_SECONDS_MAX, policy.keeps_seconds / 3) if policy.keeps_seconds else CROWDED_SECONDS_MAX
    return max(longest, min(policy.outlook.gap_seconds, safe))


def _age(job: Draft, at: datetime) -> float:
    return max(0, (at - job.sent_at).total_seconds())


def _run_times(job: Draft) -> RunTimes | None:
    return job.policy.outlook.run_times.get(job.row.model)
