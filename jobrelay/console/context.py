"""Holds what a page needs about one request: the caller, the query or form, and the way to render an answer."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from jobrelay.console.templating import NOTICES, TEMPLATES, url
from jobrelay.net import asgi
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import AssetRow
from jobrelay.schemas.views import ApiKey
from jobrelay.service.browsing import Browsing
from jobrelay.service.evidence import EventReader
from jobrelay.service.logins import Logins
from jobrelay.service.services import Services

Shape = TypeVar("Shape")
SendAsset = Callable[[Services, Request, AssetRow], Awaitable[Response]]

FORM_BYTES_MAX = 64 * 1024


class Console:
    """The services that all of the console's requests share."""

    def __init__(self, services: Services, send_asset: SendAsset) -> None:
        self.services = services
        self.send_asset = send_asset
        self.logins = Logins(services.settings, services.ledger.database)
        self.browsing = Browsing(services)
        self.event_reader = EventReader(services.settings)


class Context:
    """A request by someone who is logged in."""

    def __init__(self, console: Console, request: Request, caller: ApiKey, session: str) -> None:
        self.console = console
        self.services = console.services
        self.browsing = console.browsing
        self.request = request
        self.caller = caller
        self.session = session
        self.form = QueryParams()

    def query(self, shape: type[Shape]) -> Shape:
        return checked(dict(self.request.query_params), shape)

    async def page(self, template: str, status: int = 200, /, **values: Any) -> Response:
        return render(
            template,
            status,
            viewer=self.caller,  # Jinja keeps the name `caller` for itself.
            may_write=self.caller.role != "subscriber",
            csrf=self.console.logins.form_token(self.session),
            open_reviews=await self.browsing.open_reviews(self.caller),
            routes=self.services.comparisons.route_names(self.caller),
            notice=NOTICES.get(self.request.query_params.get("done", "")),
            **values,
        )


def render(template: str, status: int = 200, /, **values: Any) -> Response:
    return HTMLResponse(TEMPLATES.get_template(f"{template}.html").render(values), status)


def go_to(*path: str, **query: object) -> Response:
    return RedirectResponse(url(*path, **query), 303)


def checked(fields: dict[str, Any], shape: type[Shape]) -> Shape:
    """A field that was left empty counts as absent."""
    try:
        return msgspec.convert({name: value for name, value in fields.items() if value}, shape, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(400, "invalid_request", f"{error}.") from None


async def genuine_form(console: Console, request: Request, cookie: str) -> QueryParams:
    """Return the posted fields, after checking that the form came from one of our pages for this cookie."""
    try:
        body = await asgi.read_body(request.scope, request.receive, FORM_BYTES_MAX)
    except Refusal as refusal:
        too_large = Refusal(413, "form_too_large", f"The form is over {FORM_BYTES_MAX} bytes.")
        raise (too_large if refusal.status == 413 else refusal) from None
    form = QueryParams(parse_qsl(body.decode(errors="replace")))
    # A neighbouring subdomain can plant a cookie whose token it knows, but this header gives it away.
    is_ours = request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
    token = console.logins.form_token(cookie)
    if not (cookie and is_ours and hmac.compare_digest(form.get("csrf", "").encode(), token.encode())):
        raise Refusal(403, "form_not_ours", "This form is out of date, or came from another site. Reload its page.")
    return form
