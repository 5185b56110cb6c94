"""Holds what a page needs about one request: the caller, the query or form, and the way to render an answer."""

import hmac
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from jobrelay.console import forms, notices
from jobrelay.console.forms import Shape
from jobrelay.console.notices import Notice
from jobrelay.console.site import Site
from jobrelay.console.templating import TEMPLATES
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import AssetRow
from jobrelay.schemas.views import ApiKey
from jobrelay.service.browsing import Browsing
from jobrelay.service.evidence import EventReader
from jobrelay.service.logins import Logins
from jobrelay.service.services import Services

SendAsset = Callable[[Services, Request, AssetRow], Awaitable[Response]]


class Console:
    """The services that all of the console's requests share."""

    def __init__(self, services: Services, send_asset: SendAsset) -> None:
        self.services = services
        self.send_asset = send_asset
        self.logins = Logins(services.settings, services.ledger.database)
        self.browsing = Browsing(services)
        self.event_reader = EventReader(services.settings)

    def site(self, request: Request) -> Site:
        return Site(self.services.settings, request)


class Context:
    """A request by someone who is logged in."""

    def __init__(self, console: Console, request: Request, caller: ApiKey, session: str) -> None:
        self.console = console
        self.services = console.services
        self.browsing = console.browsing
        self.request = request
        self.site = console.site(request)
        self.caller = caller
        self.session = session
        self.form = QueryParams()

    def query(self, shape: type[Shape]) -> Shape:
        return forms.checked(self.request.query_params, shape)

    def fields(self, shape: type[Shape]) -> Shape:
        return forms.checked(self.form, shape)

    async def page(self, template: str, status: int = 200, /, **values: Any) -> Response:
        notice = notices.waiting(self.request)
        response = render(
            self.site,
            template,
            status,
            viewer=self.caller,  # Jinja keeps the name `caller` for itself.
            may_write=self.caller.role != "subscriber",
            csrf=self.console.logins.form_token(self.session),
            open_reviews=await self.browsing.open_reviews(self.caller),
            routes=self.services.comparisons.route_names(self.caller),
            currency=self.services.settings.currency,
            notice=notice,
            **values,
        )
        return self.site.delete_cookie(response, notices.COOKIE) if notice else response

    def done(self, notice: Notice, *path: str, **query: object) -> Response:
        """Say what an action did, on the page that is named or else on the one that its form came from."""
        response = self.site.go_to(*path, **query) if path else self.site.go_back(self.form.get("back", ""))
        return notices.leave(self.site, response, notice)

    def pinned(self, *path: str) -> Response:
        """Put the time into a preview's URL, so that going back to it never offers what its own action caused."""
        return self.site.go_to(*path, **{**self.request.query_params, "as_of": datetime.now(UTC)})


def render(site: Site, template: str, status: int = 200, /, **values: Any) -> Response:
    return HTMLResponse(TEMPLATES.get_template(f"{template}.html").render(values, site=site, url=site.url), status)


async def genuine_form(console: Console, request: Request, cookie: str) -> QueryParams:
    """Return the posted fields, after checking that the form came from one of our pages for this cookie."""
    form = await forms.posted(request)
    # A neighbouring subdomain can plant a cookie whose token it knows, but this header gives it away.
    is_ours = request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
    token = console.logins.form_token(cookie)
    if not (cookie and is_ours and hmac.compare_digest(form.get("csrf", "").encode(), token.encode())):
        detail = "Nothing was done: this form is out of date, or came from another site. Reload its page."
        raise Refusal(403, "form_not_ours", detail)
    return form
