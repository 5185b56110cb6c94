"""What an action did, shown once on the page that follows it.

A cookie carries it, so a reload does not repeat it and no link can put its own words on a page. A notice is in the
past tense, so that it stays true while its page refreshes.
"""

import base64
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from jobrelay.console.site import Site

COOKIE = "jobrelay_notice"
SECONDS = 600
# A cookie holds 4,096 bytes. A character may take six in JSON, and base64 adds a third.
CHARS_MAX = 480


class Notice(Struct, frozen=True):
    text: str
    tone: Literal["good", "warn"] = "good"


def unchanged(why: str) -> Notice:
    return Notice(f"Nothing changed: {why}.", "warn")


def with_refusals(text: str, refused: Mapping[str, str]) -> Notice:
    """Add to a bulk action's notice why each thing that it left was left, the commonest reason first."""
    if not refused:
        return Notice(text)
    examples, counts = {why: name for name, why in refused.items()}, Counter(refused.values())
    reasons = (f"{examples[why]}{f' and {n - 1:,} more' if n > 1 else ''}: {why}" for why, n in counts.most_common())
    return Notice(f"{text} Not done for {len(refused):,}. {' '.join(reasons)}", "warn")


def leave(site: Site, response: Response, notice: Notice) -> Response:
    text = notice.text if len(notice.text) <= CHARS_MAX else f"{notice.text[:CHARS_MAX]}…"
    value = base64.urlsafe_b64encode(msgspec.json.encode(Notice(text, notice.tone)))
    return site.set_cookie(response, COOKIE, value.decode().rstrip("="), SECONDS)


def waiting(request: Request) -> Notice | None:
    """A page that refreshes itself in another tab must not take the notice away."""
    if COOKIE in request.cookies and "x-refresh" not in request.headers:
        with suppress(ValueError, msgspec.DecodeError):
            return msgspec.json.decode(base64.urlsafe_b64decode(request.cookies[COOKIE] + "=="), type=Notice)
    return None
