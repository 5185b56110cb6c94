"""The states, sources and reasons that describe a job. They are stored, and older releases read them strictly."""

from typing import Literal, TypeGuard

EndState = Literal["completed", "failed", "canceled"]
State = Literal["creating", "queued", "running", "completed", "failed", "canceled"]

# A job only ever moves to a higher rank.
RANK: dict[State, int] = {
    "creating": 0,
    "queued": 1,
    "running": 2,
    "completed": 3,
    "failed": 3,
    "canceled": 3,
}

# A source says who reported a change, or who decided on it.
Source = Literal[
    "api",
    "submit",
    "webhook",
    "poll",
    "lookup",
    "cancel",
    "deadline",
    "review",
    "copy",
    "callback",
    "replay",
    "recover",
    "retention",
]

OperationState = Literal["pending", "sent", "accepted", "confirmed", "failed", "needs_review"]

TaskKind = Literal["after", "submit", "lookup", "poll", "cancel", "deadline", "copy", "progress", "notify", "sweep"]
WebhookEvent = Literal["start", "output", "logs", "completed"]

EntryKind = Literal["state", "operation", "review", "callback", "note"]

# A subscriber reads every tenant's jobs and files, and changes nothing.
KeyRole = Literal["tenant", "subscriber", "operator"]

ErrorCode = Literal[
    "provider_failed",
    "provider_rejected",
    "deadline_exceeded",
    "output_expired",
    "output_rejected",
    "failed_by_review",
    "earlier_job_failed",
]

ReviewReason = Literal[
    "no_proof",
    "several_candidates",
    "key_conflict",
    "result_mismatch",
    "superseded_unsent",
    "duplicate",
    "conflicting_ends",
    "stalled_copy",
    "host_not_allowed",
    "provider_unreachable",
    "unconfirmed_write",
    "replay_differs",
]

# A job waits on a review with one of these reasons, and its end closes the review. Other reviews only inform, and stay
# open until someone resolves them.
BLOCKING: tuple[ReviewReason, ...] = (
    "no_proof",
    "several_candidates",
    "superseded_unsent",
    "stalled_copy",
    "host_not_allowed",
    "provider_unreachable",
    "unconfirmed_write",
)

IfUncertain = Literal["review", "fail", "resend"]
RESENDS_MAX = 2  # How often `resend` sends a job again.

ReviewAction = Literal["bind", "resend", "fail", "dismiss"]

REVIEW_ACTIONS: dict[ReviewReason, tuple[ReviewAction, ...]] = {
    "no_proof": ("bind", "resend", "fail"),
    "several_candidates": ("bind", "resend", "fail"),
    "result_mismatch": ("bind", "resend", "fail", "dismiss"),
    "superseded_unsent": ("resend", "fail", "dismiss"),
    "key_conflict": ("dismiss",),
    "duplicate": ("dismiss",),
    "conflicting_ends": ("dismiss",),
    "stalled_copy": ("fail", "dismiss"),
    "host_not_allowed": ("fail", "dismiss"),
    "provider_unreachable": ("fail", "dismiss"),
    "unconfirmed_write": ("fail", "dismiss"),
    "replay_differs": ("bind", "dismiss"),
}


def is_end(state: State | None) -> TypeGuard[EndState]:
    return state is not None and RANK[state] == RANK["completed"]
