"""Delivering an end to the caller's URL: at least once, with each try on the timeline."""

from jobrelay.schemas.backoff import backoff_seconds
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.facts import CallbackAnswered
from jobrelay.schemas.rules.draft import Draft

# With the default first wait, these tries span about three days.
TRIES_MAX = 20
GROWTH = 3
LONGEST_SECONDS = 6 * 3600


def answered(job: Draft, fact: CallbackAnswered) -> None:
    task = job.held_by(fact.lease_id)
    if task is None:
        job.note("callback", f"an overtaken try ended: {fact.outcome}", "callback")
        return
    tries = task.tries + 1
    if fact.delivered or fact.is_final or tries >= TRIES_MAX:
        job.note(
            "callback", f"{'delivered' if fact.delivered else 'given up'} on try {tries}: {fact.outcome}", "callback"
        )
        job.drop("notify")
        return
    first = job.policy.timing.callback_retry_first_seconds
    wait = backoff_seconds(task.tries, first, LONGEST_SECONDS, growth=GROWTH, seed=job.row.job_id)
    wait = max(wait, min(fact.retry_after_seconds or 0, LONGEST_SECONDS))
    job.note("callback", f"try {tries} failed, the next is in {wait:.0f} seconds: {fact.outcome}", "callback")
    job.schedule("notify", job.after(wait), tries, fact.outcome)


def send_again(job: Draft) -> None:
    if not (job.ended and job.row.callback_url):
        raise Refusal(409, "no_callback", "Only an ended job with a callback_url has a callback to send.")
    job.schedule("notify", job.now)
