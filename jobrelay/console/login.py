"""Logging in and out."""

import secrets
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import Response

from jobrelay.console import forms, notices
from jobrelay.console.context import Console, Context, genuine_form, render
from jobrelay.console.notices import Notice
from jobrelay.console.site import page_path
from jobrelay.console.templating import ROOT
from jobrelay.schemas.errors import Refusal
from jobrelay.service.logins import SESSION_SECONDS

SESSION_COOKIE = "jobrelay_session"
# Before there is a session, the login form's CSRF token is tied to this cookie.
LOGIN_COOKIE = "jobrelay_login"


def login_url(base_url: str, link: str) -> str:
    return base_url + page_path("enter", token=link)


async def ask_to_log_in(console: Console, request: Request, *, is_action: bool) -> Response:
    """An action is never carried out after the login, since its page may be out of date. The person is told so."""
    site = console.site(request)
    if not is_action:
        return site.go_to("login", next=site.here if request.method != "POST" and site.here != ROOT else None)
    origin = None
    with suppress(Refusal):
        origin = (await forms.posted(request)).get("back")
    notice = Notice("Your session had ended, so your action was not carried out. Do it again once logged in.", "warn")
    return notices.leave(site, site.go_to("login", next=origin), notice)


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
            return console.site(request).go_to()
        return _form(console, request, "", refusal)


async def log_out(context: Context) -> Response:
    await context.console.logins.end(context.session)
    return context.site.delete_cookie(context.site.go_to("login"), SESSION_COOKIE)


def _form(console: Console, request: Request, wanted: str, refusal: Refusal | None = None) -> Response:
    site, cookie = console.site(request), request.cookies.get(LOGIN_COOKIE) or secrets.token_urlsafe(32)
    values = {"csrf": console.logins.form_token(cookie), "next": wanted, "notice": notices.waiting(request)}
    response = render(site, "login", refusal.status if refusal else 200, problem=refusal, **values)
    return site.set_cookie(response, LOGIN_COOKIE, cookie, SESSION_SECONDS)


def _admit(console: Console, request: Request, session: str, wanted: str) -> Response:
    site = console.site(request)
    return site.set_cookie(site.go_back(wanted), SESSION_COOKIE, session, SESSION_SECONDS)
