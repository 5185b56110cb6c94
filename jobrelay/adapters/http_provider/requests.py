"""Builds an HTTP provider's create request for one order."""

from typing import NamedTuple

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from jobrelay.adapters.http_provider import templates
from jobrelay.adapters.multipart import multipart
from jobrelay.adapters.types import InputFile, Order
from jobrelay.net.http import Upload
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.text import parse_exactly
from jobrelay.settings.http_provider import CreateCall


class Request(NamedTuple):
    method: str
    url: str
    body: bytes | Upload | None
    headers: dict[str, str]


def create_request(create: CreateCall, order: Order) -> Request:
    values = {"model": order.model, "reference": order.reference, "input": parse_exactly(order.input)}
    values |= templates.input_values(create, order.input) | (
        {"webhook_url": order.webhook_url} if order.webhook_url else {}
    )
    method, url = templates.method_and_path(create, values)
    headers = {create.idempotency_header: order.reference} if create.idempotency_header else {}
    if create.body is None and not create.extra and method in ("GET", "DELETE"):
        return Request(method, url, None, headers)
    body = templates.filled("{input}" if create.body is None else create.body, values)
    if create.format == "file":
        file = order.files.get(str(body))
        if file is None:
            raise Refusal(400, "invalid_request", f'This action sends {create.body}, which must be {{"$asset": ...}}.')
        return Request(method, url, Upload(file.chunks(), file.size), headers | {"Content-Type": file.content_type})
    if create.extra or create.format == "multipart":
        if not isinstance(body, dict):
            raise Refusal(400, "invalid_request", f"This action sends {create.body}, which must be an object.")
        body |= templates.filled(create.extra, values)
    if create.format == "json":
        return Request(method, url, None if body is UNSET else msgspec.json.encode(body), headers)
    upload, content_type = multipart(
        {name: order.files.get(str(it)) or templates.as_text(it) for name, it in body.items() if it is not None}
    )
    return Request(method, url, upload, headers | content_type)


async def hollow_request(create: CreateCall, order: Order) -> Request:
    """Build the request with each file cut to one byte, so that it can be validated in memory."""
    files = {link: InputFile.holding(file.name, file.content_type, b"-") for link, file in order.files.items()}
    request = create_request(create, replace(order, files=files))
    if isinstance(request.body, Upload):
        return request._replace(body=b"".join([chunk async for chunk in request.body]))
    return request
