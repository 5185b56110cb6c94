"""The console as an ASGI application: its routes, and the guards that every one of them passes."""

import logging
import mimetypes
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from jobrelay.console import (
    action_log,
    comparisons,
    groups,
    job,
    job_list,
    login,
    overview,
    provider_events,
    retries,
    reviews,
    spend,
)
from jobrelay.console.context import Console, Context, SendAsset, genuine_form, render
from jobrelay.console.forms import invalid
from jobrelay.console.templating import ROOT, STATIC
from jobrelay.ledger.database import BadData
from jobrelay.schemas.errors import JobrelayError, Refusal, Unavailable
from jobrelay.service.access import require_writer
from jobrelay.service.services import Services

log = logging.getLogger(__name__)

OpenPage = Callable[[Console, Request], Awaitable[Response]]
Page = Callable[..., Awaitable[Response]]  # A page takes the context, and the path's parameters by name.

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; media-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_UNSTORABLE = invalid("The request holds a value that the ledger cannot take, such as a control character.")


async def _static_file(console: Console, request: Request) -> Response:
    name = request.path_params["name"]
    if name not in STATIC:
        raise HTTPException(404)
    # The URL holds a hash of the content, so browsers may cache it for good.
    return Response(STATIC[name], 200, {"cache-control": "max-age=31536000"}, mimetypes.guess_type(name)[0])


async def _to_overview(console: Console, request: Request) -> Response:
    return console.site(request).go_to()


OPEN_PAGES: list[tuple[str, str, OpenPage]] = [
    ("GET", "/", _to_overview),
    ("GET", "/static/{name}", _static_file),
    ("GET", "/login", login.show_form),
    ("POST", "/login", login.log_in),
    ("GET", "/enter", login.enter_by_link),
]
PAGES: list[tuple[str, str, Page]] = [
    ("GET", "", overview.show),
    ("POST", "/logout", login.log_out),
    ("POST", "/providers/{name}/{verb}", overview.steer_provider),
    ("GET", "/jobs", job_list.show),
    ("GET", "/search", job_list.search),
    ("GET", "/retry", retries.preview),
    ("POST", "/retry", retries.retry),
    ("GET", "/jobs/{job_id}", job.show),
    ("GET", "/jobs/{job_id}/events", job.show_events),
    ("GET", "/jobs/{job_id}/logs", job.show_logs),
    ("POST", "/jobs/{job_id}/{verb}", job.act),
    ("GET", "/assets/{asset_id}", job.send_file),
    ("GET", "/reviews", reviews.show_queue),
    ("GET", "/reviews/{review_id}", reviews.show),
    ("POST", "/reviews/{review_id}", reviews.resolve),
    ("GET", "/decide", reviews.preview_many),
    ("POST", "/decide", reviews.resolve_many),
    ("GET", "/groups", groups.show),
    ("POST", "/groups", groups.act),
    ("GET", "/spend", spend.show),
    ("POST", "/budget", spend.change_budget),
    ("GET", "/routes", comparisons.show),
    ("GET", "/dead-letters", provider_events.show_dead_letters),
    ("POST", "/dead-letters", provider_events.triage_dead_letters),
    ("GET", "/unmatched", provider_events.show_unmatched),
    ("POST", "/unmatched", provider_events.adopt),
    ("POST", "/unmatched/discard", provider_events.discard_unmatched),
    ("GET", "/log", action_log.show),
]


def create_console(services: Services, send_asset: SendAsset) -> Starlette:
    console = Console(services, send_asset)

    def route(method: str, path: str, page: OpenPage) -> Route:
        async def endpoint(request: Request) -> Response:
            return _guarded(await page(console, request))

        return Route(ROOT + path, endpoint, methods=[method])

    routes = [route(*it) for it in OPEN_PAGES] + [route(method, path, _private(page)) for method, path, page in PAGES]
    handlers = dict.fromkeys((JobrelayError, HTTPException, Exception), partial(_failure, console))
    app = Starlette(routes=routes, exception_handlers=handlers)
    # Starlette would build that redirect from the Host header, which a caller can forge.
    app.router.redirect_slashes = False
    return app


def _private(page: Page) -> OpenPage:
    async def admit(console: Console, request: Request) -> Response:
        session = request.cookies.get(login.SESSION_COOKIE, "")
        caller = await console.logins.caller(session)
        is_action = request.method == "POST" and page is not login.log_out
        if caller is None:
            return await login.ask_to_log_in(console, request, is_action=is_action)
        context = Context(console, request, caller, session)
        try:
            if request.method == "POST":
                context.form = await genuine_form(console, request, session)
            if is_action:
                require_writer(caller)
            return await page(context, **request.path_params)
        except (Refusal, BadData) as error:
            refusal = error if isinstance(error, Refusal) else _UNSTORABLE
            title, back = HTTPStatus(refusal.status).phrase, context.form.get("back", "")
            return await context.page("refusal", refusal.status, title=title, detail=str(refusal), back=back)

    return admit


def _guarded(response: Response) -> Response:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response


async def _failure(console: Console, request: Request, error: Exception) -> Response:
    """Render an error page without using the ledger, which may be what failed."""
    status, detail = 500, "Something failed on our side. The log has the details."
    if isinstance(error, HTTPException):
        status, detail = error.status_code, "The console has no such page."
    elif isinstance(error, JobrelayError):
        log.warning("The console cannot answer: %s", error)
        summary = error.summary if isinstance(error, Unavailable) else "The console cannot answer"
        status, detail = 503, f"{summary}. Try again in a moment."
    if request.method == "POST" and status >= 500:
        detail += " Your action may have been carried out all the same."
    return _guarded(render(console.site(request), "failure", status, title=HTTPStatus(status).phrase, detail=detail))
