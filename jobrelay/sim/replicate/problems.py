"""Replicate's error replies."""

import math

from aiohttp import web

from jobrelay.sim.refusal import Refusal
from jobrelay.sim.server import json_response

TITLES = {401: "Unauthenticated", 402: "Insufficient credit", 404: "Not found", 422: "Invalid version or not permitted"}


def problem(refusal: Refusal, wait_in_body: bool) -> web.Response:
    title = TITLES.get(refusal.status, refusal.phrase)
    body: dict[str, object] = {"title": title, "detail": refusal.detail, "status": refusal.status}
    if refusal.field:
        fields = [{"type": "invalid", "field": refusal.field, "description": refusal.detail}]
        body |= {"title": "Input validation failed", "invalid_fields": fields}
    if (seconds := refusal.retry_after) is not None and wait_in_body:
        whole = math.ceil(seconds)
        body["detail"] = f"{refusal.detail} Your rate limit resets in ~{whole}s."
        body["retry_after"] = whole if whole == seconds else seconds
    return json_response(body, refusal.status, "application/problem+json")
