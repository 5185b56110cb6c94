"""Replicate's error replies."""

import math
from http.client import responses

from aiohttp import web

from jobrelay.sim.faults import Faults
from jobrelay.sim.server import json_response

KNOWN = {
    401: ("Unauthenticated", "You did not pass a valid authentication token"),
    402: ("Insufficient credit", "You have insufficient credit to run this model."),
    403: ("Forbidden", "This account is locked."),
    404: ("Not found", "The requested resource could not be found."),
}


class Problem(Exception):
    def __init__(self, status: int, title: str, detail: str, **extra: object) -> None:
        super().__init__(detail)
        self.status = status
        self.body = {"title": title, "detail": detail, "status": status, **extra}
        self.headers: dict[str, str] = {}

    def response(self) -> web.Response:
        response = json_response(self.body, self.status, "application/problem+json")
        response.headers.update(self.headers)
        return response


def problem(status: int) -> Problem:
    phrase = responses.get(status, "Error")
    return Problem(status, *KNOWN.get(status, (phrase, f"{phrase}.")))


def failure(status: int, faults: Faults) -> Problem:
    """An injected failure, which tells how long to wait if it is a 429."""
    return throttled(faults.retry_after_seconds, faults) if status == 429 else problem(status)


def throttled(seconds: float, faults: Faults) -> Problem:
    whole = math.ceil(seconds)
    if faults.retry_after_header:
        refusal = Problem(429, "Too Many Requests", "Request was throttled.")
        refusal.headers["Retry-After"] = str(whole)
        return refusal
    detail = f"Request was throttled. Your rate limit resets in ~{whole}s."
    return Problem(429, "Too Many Requests", detail, retry_after=whole if whole == seconds else seconds)


def invalid(field: str, description: str) -> Problem:
    fields = [{"type": "invalid", "field": field, "description": description}]
    return Problem(422, "Input validation failed", description, invalid_fields=fields)


def invalid_version() -> Problem:
    detail = "The specified version does not exist (or perhaps you don't have permission to use it?)"
    return Problem(422, "Invalid version or not permitted", detail)
