"""What every route needs: the caller, a checked body, and a JSON answer."""

import re
from collections.abc import Awaitable
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from fastapi import Path, Query, Request, Response

from jobrelay.net import asgi
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.escapes import with_plain_words
from jobrelay.schemas.names import NAME_PATTERN
from jobrelay.schemas.views import ApiKey
from jobrelay.service.access import TokenCaller, not_for_tokens, require_writer, visible_tenant
from jobrelay.service.services import Services
from jobrelay.service.tokens import bearer_token
from jobrelay.service.viewer import Viewer

Body = TypeVar("Body")
Result = TypeVar("Result")

WAIT_SECONDS_DEFAULT = 60
WAIT_SECONDS_MAX = 300

Limit = Annotated[int, Query(ge=1, le=1000)]
RowCursor = Annotated[int | None, Query(ge=1, lt=2**63)]
Text = Annotated[str | None, Query(max_length=1024, pattern=r"^[^\x00]*$")]
# An empty one is refused, since it would otherwise read as "no filter".
_LABEL: dict[str, Any] = {"min_length": 1, "max_length": 255, "pattern": r"^[^\x00-\x1f\x7f]*$"}
QueryLabel = Annotated[str | None, Query(**_LABEL)]
PathLabel = Annotated[str, Path(**_LABEL)]
Tenant = Annotated[str | None, Query(pattern=f"^{NAME_PATTERN}$", description="For operators.")]
Links = Annotated[bool, Query(description="Give the files' URLs as links that need no key. A token always gets them.")]

_CALLER = "jobrelay.caller"
_PREFER_WAIT = re.compile(r'(?:^|,)\s*wait\s*(?:=\s*"?(\d{1,40})"?\s*)?(?:[,;]|$)', re.IGNORECASE)
_encode = msgspec.json.Encoder().encode


def services_of(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def caller_of(request: Request, authorization: str | None = None) -> tuple[Services, ApiKey]:
    """Admit an API key. Every token is refused, so a route is closed to them unless it asks for more."""
    services, caller = await _authenticated(request, authorization)
    if isinstance(caller, TokenCaller):
        raise not_for_tokens("use this route")
    return services, caller


async def viewer_of(request: Request, links: bool = False) -> tuple[Services, Viewer]:
    """Admit a key, or a token that reads. The route must show nothing but through the viewer."""
    services, caller = await _authenticated(request)
    if isinstance(caller, TokenCaller) and caller.grant.upload:
        raise not_for_tokens("read")
    if links:
        require_writer(caller)
    return services, Viewer(caller, services.assets, links)


async def uploader_of(request: Request) -> tuple[Services, ApiKey]:
    """Admit a key, or a token that uploads."""
    services, caller = await _authenticated(request)
    if isinstance(caller, TokenCaller) and not caller.grant.upload:
        raise not_for_tokens("upload")
    return services, caller


async def _authenticated(request: Request, authorization: str | None = None) -> tuple[Services, ApiKey]:
    services, authorization = services_of(request), authorization or request.headers.get("authorization")
    token = bearer_token(authorization)
    caller = await (services.tokens.caller(token) if token else services.authenticator.caller(authorization))
    request.scope[_CALLER] = caller
    # Browsers have a share of their own, so that they cannot shut out their application's backend.
    asgi.charge_to(request.scope, f"{caller.tenant}'s tokens" if token else caller.tenant)
    if request.method not in ("GET", "HEAD"):
        require_writer(caller)
    return services, caller


async def while_allowed(request: Request, work: Awaitable[Result]) -> Result:
    """Wait for `work` only for as long as the request's key or token stays valid."""
    return await services_of(request).authenticator.while_allowed(request.scope[_CALLER], work)


async def body_of(request: Request, shape: type[Body]) -> Body:
    limits = services_of(request).settings.limits
    body = await asgi.read_body(request.scope, request.receive, limits.body_bytes_max)
    _refuse_own_key(request, body)
    asgi.check_depth(body, limits)
    # Hashing a request makes an object of each value.
    if body.count(b",") >= limits.json_values_max:
        raise Refusal(
            413,
            "json_too_large",
            f"The JSON has over limits.json_values_max ({limits.json_values_max}) values or commas.",
        )
    try:
        return msgspec.json.decode(body.decode("utf-8-sig") or "{}", type=shape)
    except msgspec.ValidationError as error:
        raise Refusal(400, "invalid_request", f"{error}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(400, "body_malformed", f"The body is not valid JSON in UTF-8: {error}.") from None


def _refuse_own_key(request: Request, body: bytes) -> None:
    """A request is stored, published and sent on. One SDK can send its whole client, key and all, as the input."""
    scope = request.scope
    secret = (asgi.header(scope, b"authorization") or b"").partition(b" ")[2].strip().removeprefix(b"jr_")
    request_key = asgi.header(scope, b"idempotency-key") or b""
    if secret and (secret in with_plain_words(body) or secret in request_key or secret in scope["path"].encode()):
        detail = "This request holds the API key that it was sent with, so it was not stored or sent on."
        raise Refusal(400, "request_holds_key", detail)


def own_tenant(caller: ApiKey, wanted: str | None) -> str:
    """The caller's tenant, or the one that an operator names."""
    return visible_tenant(caller, wanted) or caller.tenant


def choices(name: str, given: list[str] | None, literal: Any) -> list[Any]:
    """Read a parameter that may be repeated or hold commas."""
    chosen = list(dict.fromkeys(word.strip() for text in given or () for word in text.split(",")))
    if wrong := [word for word in chosen if word not in get_args(literal)]:
        detail = f"`{name}` takes {', '.join(get_args(literal))}, and not {wrong[0][:80]!r}."
        raise Refusal(400, "invalid_request", detail)
    return chosen


def wait_seconds_of(request: Request) -> int:
    """Read the seconds of `Prefer: wait=N`, as RFC 7240 defines it."""
    asked = _PREFER_WAIT.search(",".join(request.headers.getlist("prefer")))
    return min(int(asked[1] or WAIT_SECONDS_DEFAULT), WAIT_SECONDS_MAX) if asked else 0


def answer(view: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode(view), status, headers, "application/json")
