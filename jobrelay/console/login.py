"""Logging in and out."""

import re
import secrets
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from jobrelay.console.context import Console, Context, genuine_form, go_to, render
from jobrelay.console.templating import ROOT, url
from jobrelay.schemas.errors import Refusal
from jobrelay.service.logins import SESSION_SECONDS

SESSION_COOKIE = "jobrelay_session"
# Before there is a session, the login form's CSRF token is tied to this cookie.
LOGIN_COOKIE = "jobrelay_login"
# The path may hold no dots or escapes, so that a redirect cannot leave the console.
_OUR_PAGE = re.compile(rf"{ROOT}(/[\w-]+)*(\?[\w%&=+.~-]*)?", re.ASCII)


def login_url(origin: str, link: str) -> str:
    return origin + url("enter", token=link)


def ask_to_log_in(request: Request) -> Response:
    wanted = request.scope["path"] + (f"?{query}" if (query := request.scope["query_string"].decode("latin-1")) else "")
    return go_to("login", next=wanted if request.method == "GET" and wanted != ROOT else None)


async def show_form(console: Console, request: Request) -> Response:
    return _form(console, request, request.query_params.get("next", ""))


async def log_in(console: Console, request: Request) -> Response:
    wanted = ""
    try:
        form = await genuine_form(console, request, request.cookies.get(LOGIN_COOKIE, ""))
        wanted = form.get("next", "")
        caller = await console.services.authenticator.caller(f"Bearer {form.get('key') or '-'}")
        return _admit(console, request, await console.logins.start(caller.key_id), wanted)
    except Refusal as refusal:
        return _form(console, request, wanted, refusal)


async def enter_by_link(console: Console, request: Request) -> Response:
    try:
        return _admit(console, request, await console.logins.start_by_link(request.query_params.get("token", "")), "")
    except Refusal as refusal:
        if await console.logins.caller(request.cookies.get(SESSION_COOKIE, "")):
            return go_to()
        return _form(console, request, "", refusal)


async def log_out(context: Context) -> Response:
    await context.console.logins.end(context.session)
    response = go_to("login")
    response.delete_cookie(SESSION_COOKIE, ROOT)
    return response


def _form(console: Console, request: Request, wanted: str, refusal: Refusal | None = None) -> Response:
    cookie = request.cookies.get(LOGIN_COOKIE) or secrets.token_urlsafe(32)
    status, csrf = refusal.status if refusal else 200, console.logins.form_token(cookie)
    return _with_cookie(console, request, render("login", status, csrf=csrf, next=wanted, problem=refusal), cookie)


def _admit(console: Console, request: Request, session: str, wanted: str) -> Response:
    response = RedirectResponse(wanted if _OUR_PAGE.fullmatch(wanted) else ROOT, 303)
    return _with_cookie(console, request, response, session, SESSION_COOKIE)


def _with_cookie(
    console: Console, request: Request, response: Response, value: str, name: str = LOGIN_COOKIE
) -> Response:
    secure = _came_by_https(console, request)
    response.set_cookie(name, value, SESSION_SECONDS, path=ROOT, secure=secure, httponly=True, samesite="lax")
    return response


def _came_by_https(console: Console, request: Request) -> bool:
    """Guess from the proxy's headers whether TLS was used. A false claim only makes the caller's cookie stricter."""
    settings, headers = console.services.settings, request.headers
    ours = [urlsplit(address) for address in (settings.public_url, settings.server.url) if address]
    return (
        headers.get("x-forwarded-proto", "").startswith("https")
        or headers.get("origin", "").startswith("https:")
        or any((address.scheme, address.netloc) == ("https", headers.get("host")) for address in ours)
    )
