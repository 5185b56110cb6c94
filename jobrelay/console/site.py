"""Where a browser sees the console: the path that a proxy puts before it, its links, and its cookies."""

import re
from collections.abc import Sequence
from datetime import datetime
from urllib.parse import quote, urlencode, urlsplit

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from jobrelay.console.templating import ROOT
from jobrelay.settings import Settings

# Neither may hold a dot segment, an escape or two slashes in a row, so that no link or redirect can leave the console.
_PREFIX = re.compile(r"(/[\w~-][\w.~-]*)*", re.ASCII)
_OUR_PAGE = re.compile(rf"{ROOT}(/[\w-]+)*(\?[\w%&=+.~-]*)?", re.ASCII)


class Site:
    def __init__(self, settings: Settings, request: Request) -> None:
        headers = request.headers
        ours = [urlsplit(address) for address in (settings.server.url, settings.public_url) if address]
        asked = [it for it in ours if it.netloc == headers.get("x-forwarded-host", headers.get("host"))]
        prefix = headers.get("x-forwarded-prefix", asked[0].path if asked else "").rstrip("/")
        self._prefix = prefix if _PREFIX.fullmatch(prefix) else ""
        # A false claim of TLS only makes the caller's own cookies stricter.
        self._is_secure = (
            headers.get("x-forwarded-proto", "").startswith("https")
            or headers.get("origin", "").startswith("https:")
            or any(it.scheme == "https" for it in asked)
        )
        # Forms carry this path, without the prefix, to say where they came from.
        self.here = request.scope["path"] + _query(request.query_params.multi_items())

    def url(self, /, *path: str, **query: object) -> str:
        return self._prefix + page_path(*path, **query)

    def url_of(self, page: str) -> str:
        """Return the URL of a path that a caller sent, or the overview's if it is not one of the console's."""
        return self._prefix + (page if _OUR_PAGE.fullmatch(page) else ROOT)

    def go_to(self, /, *path: str, **query: object) -> Response:
        return RedirectResponse(self.url(*path, **query), 303)

    def go_back(self, page: str) -> Response:
        return RedirectResponse(self.url_of(page), 303)

    def set_cookie(self, response: Response, name: str, value: str, seconds: int) -> Response:
        response.set_cookie(
            name, value, seconds, path=self.url(), secure=self._is_secure, httponly=True, samesite="lax"
        )
        return response

    def delete_cookie(self, response: Response, name: str) -> Response:
        return self.set_cookie(response, name, "", 0)


def page_path(*path: str, **query: object) -> str:
    return "/".join([ROOT, *(quote(part, safe="") for part in path)]) + _query(list(query.items()))


def _query(pairs: Sequence[tuple[str, object]]) -> str:
    given = [(name, value.isoformat() if isinstance(value, datetime) else value) for name, value in pairs if value]
    return f"?{urlencode(given)}" if given else ""
