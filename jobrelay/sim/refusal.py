"""A call that is turned down. Each simulator words it as its provider would."""

from collections.abc import Mapping
from datetime import UTC, datetime
from http.client import responses
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from jobrelay.sim.files import Blob

T = TypeVar("T")

_DETAILS = {
    401: "You did not pass a valid authentication token",
    402: "You have insufficient credit to run this model.",
    403: "This account is locked.",
    404: "The requested resource could not be found.",
    429: "Request was throttled.",
}


class Refusal(Exception):
    def __init__(
        self, status: int, detail: str | None = None, *, field: str | None = None, retry_after: float | None = None
    ) -> None:
        self.status = status
        self.phrase = responses.get(status, "Error")
        self.detail = detail or _DETAILS.get(status, f"{self.phrase}.")
        self.field = field
        self.retry_after = retry_after
        super().__init__(self.detail)


def invalid(field: str, detail: str) -> Refusal:
    return Refusal(422, detail, field=field)


def convert(value: object, shape: type[T], field: str) -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise invalid(field, f"{field}: {error}") from None


def decode(raw: bytes | str, shape: type[T], field: str = "body") -> T:
    # msgspec, because orjson reads an integer beyond 64 bits as a float.
    try:
        return msgspec.json.decode(raw, type=shape)
    except msgspec.ValidationError as error:
        raise invalid(field, str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(400, f"The {field} cannot be read: {error}") from None


async def read_object(request: web.Request) -> dict[str, Any]:
    return decode(await request.read(), dict[str, Any])


async def read_form(request: web.Request, part: str) -> tuple[Blob, dict[str, str]]:
    """A multipart body's file, and its other fields."""
    try:
        form = await request.post()
    except ValueError as error:
        raise Refusal(400, f"The form cannot be read: {error}") from None
    upload = form.get(part)
    if not isinstance(upload, web.FileField):
        raise invalid(part, f"{part}: Required, as a part of a multipart body that has a file name")
    with upload.file:
        file = Blob(upload.filename, upload.file.read(), upload.content_type)
    return file, {name: value for name, value in form.items() if isinstance(value, str)}


def moment_of(query: Mapping[str, str], name: str) -> datetime:
    try:
        moment = datetime.fromisoformat(query[name])
    except ValueError:
        raise invalid(name, f"{name}: Not an ISO 8601 time") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def whole_number(request: web.Request, name: str, default: int, most: int, least: int = 1) -> int:
    text = request.query.get(name, str(default))
    if not (text.isascii() and text.isdigit() and len(text) < 12 and least <= int(text) <= most):
        raise invalid(name, f"{name}: Not a whole number from {least} to {most}")
    return int(text)
