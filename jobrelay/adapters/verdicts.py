"""Reads a reply by rules, in order. Every adapter ends with the standard rules, and settings can put theirs first."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard, get_args

from msgspec import Raw

from jobrelay.schemas.paths import matches
from jobrelay.settings.rules import JobVerdict, Rule, Verdict, as_filter

STANDARD_RULES = (
    Rule(
        http=(429,),
        says=("insufficient_quota", "billing_hard_limit", "enough credits", "exhausted balance"),
        then="hold_account",
    ),
    Rule(http=(429,), then="hold_model"),
    Rule(http=(401, 402), then="hold_account"),
    Rule(http=(404,), then="missing"),
    Rule(http=(400, 403, 405, 409, 413, 415, 422), then="rejected"),
)

_STATES = get_args(JobVerdict)


@dataclass
class ReplyParts:
    """The parts of a reply that rules look at."""

    http: int
    message: str
    call: str = ""
    body: Any = None
    status: str | None = None
    names_job: bool = False  # It holds the id of the job that was asked about, which a gateway's error never does.

    @cached_property
    def comparable(self) -> list[Any]:
        """The body as a rule's `when` tests it."""
        return [_with_floats(self.body)]


def verdict_of(rules: Iterable[Rule], parts: ReplyParts) -> Verdict | None:
    return next((rule.then for rule in rules if _covers(rule, parts) and _holds(rule, parts)), None)


def is_state(verdict: Verdict | None) -> TypeGuard[JobVerdict]:
    return verdict in _STATES


def _covers(rule: Rule, parts: ReplyParts) -> bool:
    """A rule that names no call or no HTTP status covers only the replies of which it is safe to believe it."""
    if parts.call not in (rule.call or (("create", "status") if is_state(rule.then) else (parts.call,))):
        return False
    if rule.http:
        return parts.http in rule.http
    if is_state(rule.then):
        # The error of a read is not the job's. But some providers do report a failed job with a 5xx.
        return parts.http < 300 or (parts.names_job and bool(rule.status))
    # A create that got a 5xx may have been billed, and the text of a success may be the caller's own.
    return (parts.http < 500 or rule.then == "uncertain") and (parts.http >= 300 or not rule.says)


def _holds(rule: Rule, parts: ReplyParts) -> bool:
    return (
        (not rule.status or parts.status in rule.status)
        and (not rule.says or any(words.casefold() in parts.message.casefold() for words in rule.says))
        and (rule.when is None or bool(matches(as_filter(rule.when), parts.comparable)))
    )


def _with_floats(value: Any) -> Any:
    """A parsed reply keeps its fractions as they were written, and a condition must compare them as numbers."""
    if isinstance(value, dict):
        return {name: _with_floats(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    return float(bytes(value)) if isinstance(value, Raw) else value
