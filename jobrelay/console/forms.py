"""Reads a query or a form, and says in a person's words what is wrong with it."""

from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec import Struct, inspect
from starlette.datastructures import QueryParams
from starlette.requests import Request

from jobrelay.net import asgi
from jobrelay.schemas.errors import Refusal

Shape = TypeVar("Shape", bound=Struct)

FORM_BYTES_MAX = 256 * 1024
# These fields have a pattern, which would mean little to a reader.
_EXPECTED = {
    "amount": "a number such as 5 or 0.25",
    "provider_job_id": "up to 256 letters, digits and signs, with no spaces",
}


async def posted(request: Request) -> QueryParams:
    try:
        body = await asgi.read_body(request.scope, request.receive, FORM_BYTES_MAX)
    except Refusal as refusal:
        too_large = Refusal(413, "form_too_large", f"The form is over {FORM_BYTES_MAX} bytes.")
        raise (too_large if refusal.status == 413 else refusal) from None
    return QueryParams(parse_qsl(body.decode(errors="replace")))


def checked(given: Mapping[str, Any], shape: type[Shape]) -> Shape:
    """Take the fields that `shape` has. One that was left empty counts as absent."""
    values = {}
    for field in msgspec.structs.fields(shape):
        label = field.name.replace("_", " ")
        if value := given.get(field.name):
            try:
                values[field.name] = msgspec.convert(value, field.type, strict=False)
            except msgspec.ValidationError:
                expected = _EXPECTED.get(field.name) or _described(inspect.type_info(field.type))
                raise invalid(f"“{label.capitalize()}” must be {expected}.") from None
        elif field.required:
            raise invalid(f"“{label.capitalize()}” is missing.")
    return shape(**values)


def invalid(detail: str) -> Refusal:
    return Refusal(400, "invalid_request", detail)


def _described(kind: inspect.Type) -> str:
    match kind:
        case inspect.UnionType(types=(first, *_)):
            return _described(first)
        case inspect.LiteralType(values=values):
            return f"one of {', '.join(map(str, values))}"
        case inspect.StrType(max_length=int(length)):
            return f"plain text of at most {length:,} characters"
        case inspect.BoolType():
            return "true or false"
    return "as the console's own page gave it"
