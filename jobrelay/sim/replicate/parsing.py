"""Reads the body, route and headers of a create."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal

import msgspec

from jobrelay.sim.replicate.prediction import Target
from jobrelay.sim.replicate.problems import Problem, invalid, invalid_version
from jobrelay.sim.script import UNSCRIPTED, Script

WAIT_SECONDS_MAX = 60
CANCEL_AFTER_MIN = timedelta(seconds=5)
VERSION_ID = "[0-9a-f]{64}"

_VERSION = re.compile(rf"(?P<model>[\w.-]+/[\w.-]+)(:(?P<id>{VERSION_ID}))?|(?P<bare_id>{VERSION_ID})")
# Replicate insists on HTTPS. A receiver on this machine is let off.
_WEBHOOK = re.compile(r"https://\S+|http://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?([/?]\S*)?")
_WAIT = re.compile(r"(?:^|,)\s*wait(?:=([^,\s]*))?\s*(?:,|$)")
_DURATION = re.compile(r"(?:(\d{1,6})h)?(?:(\d{1,6})m)?(?:(\d{1,9})s?)?")


class CreateBody(msgspec.Struct):
    input: dict[str, Any]
    version: str | None = None
    webhook: str | None = None
    webhook_events_filter: tuple[Literal["start", "output", "logs", "completed"], ...] | None = None


# msgspec, because orjson reads an integer beyond 64 bits as a float.
_BODY = msgspec.json.Decoder(CreateBody)


def parse_body(raw: bytes) -> CreateBody:
    try:
        body = _BODY.decode(raw)
    except msgspec.ValidationError as error:
        raise invalid("body", str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Problem(400, "Bad Request", f"The body cannot be read: {error}") from None
    if body.webhook is not None and not _WEBHOOK.fullmatch(body.webhook):
        raise invalid("webhook", "webhook: Not a valid HTTPS URL")
    return body


def parse_script(body: CreateBody) -> Script:
    if "sim" not in body.input:
        return UNSCRIPTED
    try:
        return msgspec.convert(body.input["sim"], Script)
    except msgspec.ValidationError as error:
        raise invalid("input.sim", f"input.sim: {error}") from None


def parse_target(route: Mapping[str, str], version: str | None) -> Target:
    if not route:
        named = _VERSION.fullmatch(version or "")
        if not named:
            raise invalid_version()
        return Target(named["model"] or "simulated/model", named["id"] or named["bare_id"] or "hidden")
    if version is not None:
        raise invalid("version", "version: Not allowed on this route")
    name = f"{route['owner']}/{route['name']}"
    if route["collection"] == "deployments":
        return Target("simulated/model", "dp-simulated", deployment=name)
    return Target(name, "hidden")


def parse_wait(prefer: str | None) -> int | None:
    wait = _WAIT.search(prefer) if prefer else None
    if not wait:
        return None
    seconds = wait[1] or str(WAIT_SECONDS_MAX)
    if not re.fullmatch(r"\d\d?", seconds) or not 1 <= int(seconds) <= WAIT_SECONDS_MAX:
        raise invalid("Prefer", f"Prefer: wait must be from 1 to {WAIT_SECONDS_MAX} seconds")
    return int(seconds)


def parse_cancel_after(header: str | None) -> timedelta | None:
    if header is None:
        return None
    if parts := _DURATION.fullmatch(header):
        hours, minutes, seconds = map(int, parts.groups("0"))
        duration = timedelta(hours=hours, minutes=minutes, seconds=seconds)
        if duration >= CANCEL_AFTER_MIN:
            return duration
    raise invalid("Cancel-After", "Cancel-After: must be 5 seconds or more, such as 30, 90s or 1h30m")
