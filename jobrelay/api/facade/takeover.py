"""Whether a create without a key is the retry of an earlier one, whose key it then takes over. Pure."""

from datetime import datetime, timedelta
from typing import Literal

from jobrelay.ledger.facade import KeylessCreate

# A retry may arrive this long before the news that its first connection has closed.
DISCONNECT_LAG = timedelta(seconds=0.3)
# After an outage of the database every report is old, so a process gets this long to make a new one.
REPORT_LAG = timedelta(seconds=1)


def predecessor(
    earlier: list[KeylessCreate], retries: int, arrived_at: datetime, now: datetime, silence_max: timedelta
) -> KeylessCreate | Literal["too_early"] | None:
    """`earlier` are the identical creates, oldest first. A process that is silent for `silence_max` has died."""
    unanswered, is_too_early = [], False
    for create in earlier:
        if create.state == "left":
            unanswered.append(create)
        elif create.state == "open" and create.begun_at < arrived_at:
            asked_at, reported_at = max(arrived_at, create.changed_at), create.reported_at or create.changed_at
            if reported_at > asked_at + DISCONNECT_LAG:
                continue  # Its caller was still there after this request came.
            if now > reported_at + silence_max and now > asked_at + REPORT_LAG:
                unanswered.append(create)
            else:
                is_too_early = True
    if paid := next((create for create in unanswered if create.has_job), None):
        return paid
    if is_too_early:
        return "too_early"
    if unanswered:
        return unanswered[0]  # Its job's commit may still land.
    # The sender says that it had no answer, so one was lost, or a proxy still holds its first connection.
    earlier_tries = [create for create in earlier if create.retries < retries]
    return max(earlier_tries, key=lambda it: (it.has_job, it.state == "open", it.changed_at), default=None)
