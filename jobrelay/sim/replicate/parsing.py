"""Reads the body, route and headers of a create."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import msgspec
from aiohttp import web

from jobrelay.sim.job import Event
from jobrelay.sim.refusal import Refusal, decode, invalid
from jobrelay.sim.replicate.prediction import DEFAULT_EVENTS, Prediction
from jobrelay.sim.script import script_of

WAIT_SECONDS_MAX = 60
CANCEL_AFTER_MIN = timedelta(seconds=5)
VERSION_ID = "[0-9a-f]{64}"

_VERSION = re.compile(rf"(?P<model>[\w.-]+/[\w.-]+)(:(?P<id>{VERSION_ID}))?|(?P<bare_id>{VERSION_ID})")
# Replicate requires HTTPS. The simulator also allows HTTP on loopback.
_WEBHOOK = re.compile(r"https://\S+|http://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?([/?]\S*)?")
_WAIT = re.compile(r"(?:^|,)\s*wait(?:=([^,\s]*))?\s*(?:,|$)")
_DURATION = re.compile(r"(?:(\d{1,6})h)?(?:(\d{1,6})m)?(?:(\d{1,9})s?)?")


class CreateBody(msgspec.Struct):
    input: dict[str, Any]
    version: str | None = None
    webhook: str | None = None
    webhook_events_filter: tuple[Event, ...] | None = None
    stream: bool = False
    destination: str | None = None


def parse_prediction(raw: bytes, request: web.Request) -> Prediction:
    body = decode(raw, CreateBody)
    route = request.match_info
    if not route:
        named = _VERSION.fullmatch(body.version or "")
        if not named:
            raise Refusal(422, "The specified version does not exist (or perhaps you don't have permission to use it?)")
        prediction = _record(body, named["model"] or "simulated/model", named["id"] or named["bare_id"] or "hidden")
    elif body.version is not None:
        raise invalid("version", "version: Not allowed on this route")
    elif route["route"] == "deployments":
        prediction = _record(body, "simulated/model", "dp-simulated")
        prediction.deployment = f"{route['owner']}/{route['name']}"
    else:
        prediction = _record(body, f"{route['owner']}/{route['name']}", "hidden")
    prediction.streams = body.stream or bool(prediction.script.tokens)
    if cancel_after := parse_cancel_after(request.headers.get("Cancel-After")):
        prediction.deadline = prediction.created_at + cancel_after
    return prediction


def parse_training(raw: bytes, route: Mapping[str, str]) -> Prediction:
    body = decode(raw, CreateBody)
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", body.destination or ""):
        raise invalid("destination", "destination: Required, as owner/name")
    training = _record(body, f"{route['owner']}/{route['name']}", route["version"])
    training.destination = body.destination
    return training


def _record(body: CreateBody, model: str, version: str) -> Prediction:
    if body.webhook is not None and not _WEBHOOK.fullmatch(body.webhook):
        raise invalid("webhook", "webhook: Not a valid HTTPS URL")
    return Prediction(
        model=model,
        version=version,
        input=body.input,
        script=script_of(body.input),
        webhook=body.webhook,
        webhook_events_filter=body.webhook_events_filter,
        events=DEFAULT_EVENTS if body.webhook_events_filter is None else body.webhook_events_filter,
    )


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
