"""The OpenAPI document. Bodies are msgspec structs, so their schemas are added to FastAPI's by hand."""

from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from jobrelay.schemas.views import Problem

_REFERENCE = "#/components/schemas/{name}"
_EMPTY = (204, 304, 416)
_components: dict[str, Any] = {}


def _content(shape: Any, media_type: str = "application/json") -> dict[str, Any]:
    (schema,), components = msgspec.json.schema_components([shape], ref_template=_REFERENCE)
    _components.update(components)
    return {"content": {media_type: {"schema": schema}}}


def header(name: str, description: str) -> dict[str, Any]:
    return {"name": name, "in": "header", "description": description, "schema": {"type": "string"}}


PREFER = header("Prefer", "`wait=N` holds the answer until the job ends, for up to N seconds (300 at most).")


def route_docs(
    answer: Any,
    *,
    body: Any = None,
    statuses: tuple[int, ...] = (200,),
    headers: tuple[dict[str, Any], ...] = (),
) -> dict[str, Any]:
    """Build the keyword arguments that document a route. `answer` is None for a route that sends bytes."""
    content = _content(answer) if answer else {"content": {"*/*": {}}}
    responses: dict[int | str, Any] = {status: {} if status in _EMPTY else content for status in statuses}
    responses["default"] = {
        "description": "An RFC 9457 problem",
        **_content(Problem, "application/problem+json"),
    }
    extra: dict[str, Any] = {"parameters": list(headers)} if headers else {}
    if body:
        raw = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
        extra["requestBody"] = {"required": True, **(raw if body is bytes else _content(body))}
    return {"responses": responses, "openapi_extra": extra, "status_code": statuses[0]}


def document(app: FastAPI) -> dict[str, Any]:
    if app.openapi_schema is None:
        schema = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
        schemes = {"key": {"type": "http", "scheme": "bearer"}}
        app.openapi_schema = schema | {
            "components": {"schemas": _components, "securitySchemes": schemes},
            "security": [{"key": []}],
        }
    return app.openapi_schema
