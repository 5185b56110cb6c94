"""Delivering an end to the caller's URL: at least once, with each try on the timeline."""

from msgspec.structs import replace

from jobrelay.lifecycle.draft import Draft
from jobrelay.lifecycle.facts import CallbackAnswered, ProgressSent
from jobrelay.schemas.backoff import backoff_seconds
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.observation import Observation
from jobrelay.settings import TimingSettings

# With the default first wait, these tries span about three days.
TRIES_MAX = 20
GROWTH = 3
LONGEST_SECONDS = 6 * 3600
PROGRESS_GAP_SECONDS = 0.5


def answered(job: Draft, fact: CallbackAnswered) -> None:
    task = job.held_by(fact.lease_id)
    if task is None:
        job.note("callback", f"an overtaken try ended: {fact.outcome}", "callback")
        return
    tries = task.tries + 1
    wait = next_wait(fact, tries, job.policy.timing)
    if wait is None:
        job.note(
            "callback", f"{'delivered' if fact.delivered else 'given up'} on try {tries}: {fact.outcome}", "callback"
        )
        job.drop("notify")
        return
    job.note("callback", f"try {tries} failed, the next is in {wait:.0f} seconds: {fact.outcome}", "callback")
    job.schedule("notify", job.after(wait), tries, fact.outcome)


def next_wait(answer: CallbackAnswered, tries: int, timing: TimingSettings) -> float | None:
    """How long to wait after this many tries, or None if there is to be no other."""
    if answer.delivered or answer.is_final or tries >= TRIES_MAX:
        return None
    first = timing.callback_retry_first_seconds
    wait = backoff_seconds(tries - 1, first, LONGEST_SECONDS, growth=GROWTH, seed=answer.job_id)
    return max(wait, min(answer.retry_after_seconds or 0, LONGEST_SECONDS))


def send_again(job: Draft) -> None:
    if not (job.ended and job.calls_back_at_end):
        raise Refusal(409, "no_callback", "Only an ended job has a callback, and only if it or its tenant has a URL.")
    job.schedule("notify", job.now)
    # Lanes take turns, so a day of callbacks that are sent again does not hold up the new ones.
    job.tasks["notify"] = replace(job.tasks["notify"], lane=f"{job.tasks['notify'].lane} again")


def note_start(job: Draft) -> None:
    if job.row.webhook and job.row.callback_url and "start" in job.row.webhook.events:
        job.row.webhook = replace(job.row.webhook, start_is_due=True)
        job.schedule("progress", job.now)


def note_progress(job: Draft, seen: Observation) -> None:
    """The ledger keeps only how far the output has grown. Its text is read from the provider when it is sent."""
    webhook = job.row.webhook
    if webhook is None or job.row.callback_url is None:
        return
    chars = seen.output_chars * ("output" in webhook.events) + seen.log_chars * ("logs" in webhook.events)
    if chars > webhook.live_chars:
        job.row.webhook = replace(webhook, live_chars=chars)
        task = job.tasks.get("progress")
        if task is None or (task.lease_id and not webhook.start_is_due):
            job.schedule("progress", job.after(PROGRESS_GAP_SECONDS))


def progress_sent(job: Draft, fact: ProgressSent) -> None:
    if job.row.webhook is None or job.held_by(fact.lease_id) is None:
        return
    job.drop("progress")
    if fact.was_start:
        job.row.webhook = replace(job.row.webhook, start_is_due=False)
        if job.row.webhook.live_chars and not job.ended:
            job.schedule("progress", job.after(PROGRESS_GAP_SECONDS))
