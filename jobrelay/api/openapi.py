"""The OpenAPI document. Bodies are msgspec structs, so their schemas are added to FastAPI's by hand."""

from collections.abc import Iterator
from typing import Any, get_origin

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from msgspec.inspect import StructType, type_info
from msgspec.structs import astuple

from jobrelay.schemas.events import Completion
from jobrelay.schemas.groups import GroupEnd
from jobrelay.schemas.views import Problem

_REFERENCE = "#/components/schemas/{name}"
_EMPTY = (204, 304, 416)
_components: dict[str, Any] = {}
# In these, a field that has a default may be absent: all requests, and the answers that omit defaults.
_sparse: set[str] = set()


def _content(shape: Any, media_type: str = "application/json", *, is_request: bool = False) -> dict[str, Any]:
    (schema,), components = msgspec.json.schema_components([shape], ref_template=_REFERENCE)
    _components.update(components)
    _sparse.update(components if is_request else _omitting_defaults(type_info(shape)))
    return {"content": {media_type: {"schema": schema}}}


def _omitting_defaults(node: object) -> Iterator[str]:
    """Name such structs within a type. msgspec describes a type as a tree of structs and tuples."""
    if isinstance(node, StructType) and (get_origin(node.cls) or node.cls).__struct_config__.omit_defaults:
        yield node.cls.__name__
    for child in astuple(node) if isinstance(node, msgspec.Struct) else node if isinstance(node, tuple) else ():
        yield from _omitting_defaults(child)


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
        extra["requestBody"] = {"required": True, **(raw if body is bytes else _content(body, is_request=True))}
    return {"responses": responses, "openapi_extra": extra, "status_code": statuses[0]}


def _for_generators(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    """Spell out what JSON Schema implies, where generators of clients assume something else."""
    fields = {field: dict(about) for field, about in schema.get("properties", {}).items()}
    for about in fields.values():
        # An object with no listed properties would become a type that holds nothing.
        if "object" in about.get("type", ()):
            about.setdefault("additionalProperties", True)
        # A field with a default would become one that is always there.
        if name in _sparse and (default := about.pop("default", None)) is not None:
            said = f"The default is `{msgspec.json.encode(default).decode()}`."
            about["description"] = f"{about.get('description', '')} {said}".lstrip()
    return schema | {"properties": fields} if fields else schema


def _callback(event: Any, description: str) -> dict[str, Any]:
    signature = [header(f"webhook-{name}", "See Standard Webhooks.") for name in ("id", "timestamp", "signature")]
    post = {
        "description": description,
        "parameters": signature,
        "requestBody": {"required": True, **_content(event)},
        "responses": {"2XX": {"description": "Delivered. Anything else but 410 is tried again."}},
        "security": [],
    }
    return {"post": post}


def document(app: FastAPI) -> dict[str, Any]:
    if app.openapi_schema is None:
        schema = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
        schemes = {"key": {"type": "http", "scheme": "bearer"}}
        callbacks = {
            "completion": _callback(Completion, "Posted to a job's `callback_url` at its end."),
            "group_end": _callback(GroupEnd, "Posted to a closed group's `callback_url` at its end."),
        }
        shapes = {name: _for_generators(name, shape) for name, shape in sorted(_components.items())}
        app.openapi_schema = schema | {
            "webhooks": callbacks,
            "components": {"schemas": shapes, "securitySchemes": schemes},
            "security": [{"key": []}],
        }
    return app.openapi_schema
