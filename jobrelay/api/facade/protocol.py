"""What the facade's routes share: the caller, pages, and errors as the SDKs read them."""

from collections.abc import Sequence
from urllib.parse import urlencode

import msgspec
from fastapi import Request, Response

from jobrelay.api.facade.services import FacadeServices
from jobrelay.api.http import answer, caller_of
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.requests import Label
from jobrelay.schemas.views import ApiKey


def services_of(request: Request) -> FacadeServices:
    services: FacadeServices = request.app.state.services
    return services


async def tenant_of(request: Request) -> tuple[FacadeServices, ApiKey]:
    """Authenticate the caller. Older clients write `Token` in place of `Bearer`."""
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    _, caller = await caller_of(request, f"Bearer {key}" if scheme.lower() == "token" else None)
    return services_of(request), caller


def own_header(request: Request, name: str) -> str | None:
    """Read one of the `Jobrelay-` headers, through which an SDK's caller sets what Replicate has no field for."""
    text = request.headers.get(f"jobrelay-{name}")
    try:
        return text if text is None else text.encode("latin-1").decode()
    except UnicodeDecodeError:
        raise Refusal(422, "invalid_request", f"The header Jobrelay-{name.title()} is not UTF-8.") from None


def label_header(request: Request, name: str) -> str | None:
    try:
        text: str | None = msgspec.convert(own_header(request, name), Label | None)
    except msgspec.ValidationError as error:
        raise Refusal(422, "invalid_request", f"The header Jobrelay-{name.title()}: {error}.") from None
    return text


def page(request: Request, results: Sequence[object], cursor: str | None) -> Response:
    """Clients send their key to `next`, so its origin comes from the settings and never from a header."""
    query = urlencode({**request.query_params, "cursor": cursor})
    following = f"{services_of(request).settings.api_url}{request.scope['path']}?{query}"
    return answer({"next": following if cursor else None, "previous": None, "results": results})


def in_replicates_terms(request: Request, error: Refusal | Unavailable) -> tuple[Refusal | Unavailable, dict[str, str]]:
    """Adapt an error for Replicate's SDKs, and return it with its extra headers.

    One SDK sends a POST again after a 408, 409 or 5xx, unless a header tells it not to.
    """
    is_create = request.method == "POST" and request.scope["path"].endswith(("/predictions", "/trainings"))
    if isinstance(error, Refusal):
        error.status = 422 if error.status == 400 else error.status
    elif is_create and "idempotency-key" not in request.headers:
        error = Refusal(503, "unavailable", f"{error.summary}. The job may be recorded: list before you send it again.")
    return error, {"x-should-retry": "false"} if is_create and isinstance(error, Refusal) else {}
