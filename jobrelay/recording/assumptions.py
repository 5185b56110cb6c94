"""What an adapter takes for granted, and whether a recording bears it out.

The common assumptions are those without which no job works. Each kind's own are the ones that docs/providers.md
calls unverified, in its words. An adapter is written to work whether or not those hold.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from jobrelay.recording.records import Recording, Step, StepKind
from jobrelay.schemas.states import State, is_end

# A check says whether the assumption held, or why this run could not show it.
Check = Callable[[Recording], bool | str]

NO_WEBHOOKS = "needs --webhooks"
NO_END = "the job did not end"


class Verdict(Struct, frozen=True):
    assumption: str
    outcome: Literal["held", "did not hold", "not tested"]
    why_not: str | None
    is_needed: bool


def end_of(recording: Recording) -> Step | None:
    """The step that first showed the job's end in full."""
    steps = recording.steps_of("create", "read", "cancel", "webhook")
    ends = [
        it for it in steps if is_end(it.reading.get("state")) and not {"needs_a_read", "only_a_hint"} & set(it.reading)
    ]
    return next((step for step in ends if step.kind != "webhook"), ends[0] if ends else None)


def _state(recording: Recording) -> str | None:
    return end.reading["state"] if (end := end_of(recording)) else None


def _create_names_job(recording: Recording) -> bool | str:
    reading = next((step.reading for step in recording.steps_of("create")), {})
    return "id" in reading or (False if reading.get("outcome") == "uncertain" else "no job was made")


def _statuses_are_known(recording: Recording) -> bool | str:
    states = [step.reading.get("state") for step in recording.steps_of("create", "read", "webhook")]
    return "unknown" not in states if any(states) else "no status was read"


def _status_is_read(recording: Recording) -> bool | str:
    reads = recording.steps_of("read")
    return any("state" in step.reading for step in reads[-3:]) if reads else "there was no status call"


def _was_copied(recording: Recording) -> dict[str, bool]:
    """By each file's path, whether its last try succeeded."""
    return {step.given["path"]: "outcome" not in step.reading for step in recording.steps_of("file")}


def _files_are_copied(recording: Recording) -> bool | str:
    return all(files.values()) if (files := _was_copied(recording)) else "no file was found in the output"


def _webhooks_pass(recording: Recording) -> bool | str:
    if not recording.took_webhooks:
        return NO_WEBHOOKS
    if webhooks := recording.steps_of("webhook"):
        return all("outcome" not in step.reading for step in webhooks)
    return False if _state(recording) in ("completed", "failed") else "none came"


def _shows_usage(name: str) -> Check:
    def check(recording: Recording) -> bool | str:
        end = end_of(recording)
        return name in end.reading.get("usage", "") if end and _state(recording) == "completed" else "needs a success"

    return check


def _echoes_webhook_url(kind: StepKind) -> Check:
    def check(recording: Recording) -> bool | str:
        if not recording.webhook_url:
            return NO_WEBHOOKS
        shown = [it.reading for it in recording.steps_of(kind) if "id" in it.reading or it.reading.get("listed")]
        return all("echoes_webhook_url" in it for it in shown) if shown else f"no {kind} showed the job"

    return check


def _is_listed_soon(recording: Recording) -> bool | str:
    if not (lists := recording.steps_of("list")):
        return "no list was read"
    last = lists[-1]
    if last.reading.get("listed"):
        return True
    if "outcome" in last.reading:
        return "the list could not be read"
    return False if last.given["is_overdue"] and not last.measured["has_more"] else "the list was not read in full"


def _is_listed_while_open(recording: Recording) -> bool | str:
    """Only a list that is followed by an open status was surely made while the job was open."""
    steps = recording.steps_of("list", "read")
    open_at = [place for place, it in enumerate(steps) if it.reading.get("state") in ("queued", "running")]
    listed = [it.reading["listed"] for it in steps[: max(open_at, default=0)] if "listed" in it.reading]
    return any(listed) if listed else "no list was read while the job was open"


def _is_newest_first(recording: Recording) -> bool | str:
    orders = [step.measured["newest_first"] for step in recording.steps_of("list") if "newest_first" in step.measured]
    return all(orders) if orders else "needs a batch, and an earlier one"


def _late_cancel_keeps_result(recording: Recording) -> bool | str:
    end, steps = end_of(recording), recording.steps_of("late_cancel", "read")
    if end is None or [step.kind for step in steps[-2:]] != ["late_cancel", "read"]:
        return "needs a success"
    after = steps[-1].reading
    if after.get("outcome") not in (None, "not found"):
        return "the read after it failed"
    return all(after.get(name) == end.reading.get(name) for name in ("state", "files"))


def _sends_webhook(status: str | None, how: str) -> Check:
    """For an end with this status, or for any cancel if it is None."""

    def check(recording: Recording) -> bool | str:
        end = end_of(recording)
        is_such = end and (end.reading["status"] == status if status else end.reading["state"] == "canceled")
        if not (is_such and recording.took_webhooks):
            return f"{NO_WEBHOOKS} and {how}"
        return any(is_end(step.reading.get("state")) for step in recording.steps_of("webhook"))

    return check


def _polls_are_not_limited(recording: Recording) -> bool | str:
    statuses = [it.status for step in recording.steps_of("read") for it in step.exchanges]
    return 429 not in statuses if statuses else "there was no status call"


def _unknown_job_is_explained(recording: Recording) -> bool | str:
    if not (steps := recording.steps_of("unknown_job")):
        return NO_END
    return steps[0].reading.get("outcome") == "not found" and "no detail given" not in steps[0].reading["problem"]


def _container_files_last(recording: Recording) -> bool | str:
    cited = [was_copied for path, was_copied in _was_copied(recording).items() if ".annotations[" in path]
    return all(cited) if cited else "needs a response that cites one"


COMMON: dict[str, Check] = {
    "the create's reply names the job": _create_names_job,
    "the status call can be read": _status_is_read,
    "every status is a known one": _statuses_are_known,
    "every file can be copied": _files_are_copied,
    "webhooks arrive, verify and can be read": _webhooks_pass,
}
_LISTED = {"a new job is soon in the list": _is_listed_soon}
_LATE_CANCEL = {"a late cancel leaves the result": _late_cancel_keeps_result}
UNVERIFIED: dict[str, dict[str, Check]] = {
    "replicate": {
        "a prediction echoes the webhook URL": _echoes_webhook_url("read"),
        "a list item echoes the webhook URL": _echoes_webhook_url("list"),
        **_LISTED,
        **_LATE_CANCEL,
    },
    "fal": {
        "a cancel sends a webhook": _sends_webhook(None, "--cancel"),
        "the history lists unfinished requests": _is_listed_while_open,
        "polling is not limited": _polls_are_not_limited,
        "the result shows the billable units": _shows_usage("billable_units"),
    },
    "runpod": {
        **_LATE_CANCEL,
        "CANCELLED sends a webhook": _sends_webhook("CANCELLED", "--cancel"),
        "TIMED_OUT sends a webhook": _sends_webhook("TIMED_OUT", "a job that times out"),
        "an unknown job gets 404 and a reason": _unknown_job_is_explained,
    },
    "openai": {
        "the list is newest first": _is_newest_first,
        **_LISTED,
        **_LATE_CANCEL,
        "container files last until they are copied": _container_files_last,
    },
}
# Every other kind of account is checked for these.
OTHERS: dict[str, Check] = {**_LISTED, "the end shows usage": _shows_usage("{")}


def _own_checks(recording: Recording) -> dict[str, Check]:
    return UNVERIFIED.get(recording.account["kind"], OTHERS)


def last_steps_for(recording: Recording, end: State | None) -> list[StepKind]:
    """The free calls that only test an assumption. They come after the job's files are saved."""
    checks, steps = _own_checks(recording).values(), list[StepKind]()
    if _unknown_job_is_explained in checks:
        steps += ["unknown_job"]
    if _late_cancel_keeps_result in checks and end == "completed" and _files_are_copied(recording):
        steps += ["late_cancel", "read"]
    return steps


def verdicts(recording: Recording) -> list[Verdict]:
    found = []
    for assumption, check in (COMMON | _own_checks(recording)).items():
        result, is_needed = check(recording), assumption in COMMON
        if isinstance(result, str):
            found.append(Verdict(assumption, "not tested", result, is_needed))
        else:
            found.append(Verdict(assumption, "held" if result else "did not hold", None, is_needed))
    return found
