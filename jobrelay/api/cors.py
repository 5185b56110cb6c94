"""Says which web pages may read the API's answers. No cookie is ever allowed, and the console takes no part."""

import re
from collections.abc import Awaitable, Sequence
from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from jobrelay.api.facade.views import ROOT
from jobrelay.net import asgi
from jobrelay.net.links import LINKS_PATH

PREFLIGHT_SECONDS = 7200  # Chromium remembers a preflight for no longer than this.
# Here the URL is the credential, so an origin adds nothing to check.
_KEYLESS = (LINKS_PATH, f"{ROOT}/streams/")
_KEYED = ("/v1/", f"{ROOT}/", "/openapi.json")


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    allowing = partial(CORSMiddleware, app, allow_headers=["*"], expose_headers=["*"], max_age=PREFLIGHT_SECONDS)
    for_anyone = allowing(allow_origins=["*"], allow_methods=["GET", "HEAD"])
    for_named = allowing(allow_origin_regex="|".join(map(_pattern, origins)) or None, allow_methods=["*"])

    def by_path(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["path"].startswith(_KEYLESS):
            return for_anyone(scope, receive, send)
        is_from_page = asgi.header(scope, b"origin") is not None and scope["path"].startswith(_KEYED)
        return (for_named if is_from_page else app)(scope, receive, send)

    return by_path


def _pattern(origin: str) -> str:
    """A star stands for any origin, any subdomain or any port."""
    if origin == "*":
        return ".+"
    return re.escape(origin).replace(r"\*\.", r"[a-z0-9.-]+\.").replace(r":\*", r"(:[0-9]+)?")
