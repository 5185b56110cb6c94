"""Validates requests and replies against the provider's OpenAPI document."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec
from jsonschema_path.readers import FilePathReader
from openapi_core import OpenAPI
from openapi_core.datatypes import RequestParameters
from openapi_core.exceptions import OpenAPIError
from werkzeug.datastructures import Headers, ImmutableMultiDict

from jobrelay.adapters import payloads
from jobrelay.adapters.types import Unreadable
from jobrelay.net.http import Reply
from jobrelay.schemas.errors import Refusal, SettingsError

PROBLEMS_MAX = 5


@dataclass
class Request:
    host_url: str
    method: str
    path: str
    parameters: RequestParameters
    body: bytes | None
    content_type: str


@dataclass
class _Response:
    status_code: int
    headers: Headers
    data: bytes
    content_type: str


class Contract:
    def __init__(self, place: str, path: Path, base_url: str) -> None:
        self._base = urlsplit(base_url)
        try:
            document, base_uri = FilePathReader(str(path)).read()
            # Drop the document's servers and security, which come from the settings. A security error would quote the
            # key.
            self._paths = {name: _without_access(item) for name, item in document["paths"].items()}
            own = _without_access(document) | {"paths": self._paths, "servers": [{"url": base_url}]}
            self._api = OpenAPI.from_dict(own, base_uri=base_uri)
        except Exception as error:  # The reader, the YAML parser and the validator each raise their own errors.
            cause = str(error).partition("\n")[0][:300]
            raise SettingsError(f"{place}: {path} is not an OpenAPI 3 document that can be used: {cause}") from None

    def has_call(self, call: str) -> bool:
        method, _, target = call.partition(" ")
        path = target.partition("?")[0]
        if "{model}" in path:
            return True  # Each job's own path is checked when it is sent.
        patterns = (
            re.sub(r"\\\{.*?\\\}", "[^/]+", re.escape(name))
            for name, item in self._paths.items()
            if method.lower() in item
        )
        return any(re.fullmatch(pattern, path) for pattern in patterns)

    def request(self, method: str, url: str, headers: Mapping[str, str], body: bytes | None) -> Request:
        """A URL that the provider returned is read as if it were at `base_url`."""
        parts = urlsplit(self._base.path + url if url.startswith("/") else url)
        query = ImmutableMultiDict(parse_qsl(parts.query, keep_blank_values=True))
        parameters = RequestParameters(query=query, header=Headers(dict(headers)))
        origin, content_type = (
            f"{self._base.scheme}://{self._base.netloc}",
            headers.get("Content-Type", "application/json"),
        )
        return Request(origin, method.lower(), parts.path, parameters, body, content_type)

    def check_request(self, request: Request) -> None:
        try:
            self._api.validate_request(request)
        except OpenAPIError as error:
            detail = f"The request does not fit the provider's OpenAPI document: {_explained(error)}"
            raise Refusal(400, "invalid_request", detail) from None

    def problem_with(self, request: Request, reply: Reply) -> str | None:
        content_type, body = reply.headers.get("content-type", ""), reply.body
        with suppress(Unreadable):  # Validate the body as the adapter will read it, with odd values repaired.
            body = payloads.decoded(body, msgspec.json.Decoder(msgspec.Raw).decode, "JSON")[1]
        try:
            self._api.validate_response(
                request, _Response(reply.status, Headers(reply.headers.items()), body, content_type)
            )
        except OpenAPIError as error:
            return f"The reply does not fit the provider's OpenAPI document: {_explained(error)}"
        return None


def _without_access(part: Any) -> dict[str, Any]:
    """Remove `security` and `servers` from the document or from a path, and from each of a path's operations."""
    methods = ("get", "post", "put", "patch", "delete")
    kept = {name: value for name, value in part.items() if name not in ("security", "servers")}
    return {name: _without_access(value) if name in methods else value for name, value in kept.items()}


def _explained(error: BaseException) -> str:
    problems = list(getattr(error.__cause__, "schema_errors", ()))[:PROBLEMS_MAX]
    said = "; ".join(f"{problem.json_path}: {problem.message[:200]}" for problem in problems)
    subject = getattr(error, "name", None)
    return payloads.message(f"{subject}: {said}" if subject and said else said or str(error)) or ""
