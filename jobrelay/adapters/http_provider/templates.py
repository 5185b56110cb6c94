"""Fills placeholders such as `{input.name}` in a call. Values are escaped, so none can add a path or a parameter.

As in a URI template (RFC 6570), `{+id}` keeps its slashes.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import msgspec
from msgspec import UNSET

from jobrelay.adapters.types import ProviderJob, Rejected
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.text import JsonText, parse_exactly
from jobrelay.settings.http_provider import Call, ConfirmCall

Values = Mapping[str, Any]  # The keys are placeholders. One without a value is left out.

_PLACEHOLDER = re.compile(r"\{\+?([A-Za-z_][\w.-]*)\}")


def placeholders(template: Any) -> set[str]:
    if isinstance(template, Call):
        template = template.model_dump(include={"call", "body", "extra", "match"})
    if isinstance(template, dict | list):
        return set().union(*map(placeholders, template.values() if isinstance(template, dict) else template))
    return set(_PLACEHOLDER.findall(template)) if isinstance(template, str) else set()


def _uses_input(call: Call) -> bool:
    return any(name.startswith("input") for name in placeholders(call))


def input_values(call: Call, job_input: JsonText | None) -> dict[str, Any]:
    return _parts_named(call, "input", parse_exactly(job_input)) if job_input and _uses_input(call) else {}


def _parts_named(call: Call, root: str, document: Any) -> dict[str, Any]:
    """The parts of a document that this call names, as in `{root.items.0.name}`."""
    values = {}
    for name in sorted(placeholders(call)):
        first, *steps = name.split(".")
        value = document if first == root and document is not None else UNSET
        for step in steps:
            fields = {str(index): it for index, it in enumerate(value)} if isinstance(value, list) else value
            value = fields.get(step, UNSET) if isinstance(fields, dict) else UNSET
        if value is not UNSET:
            values[name] = value
    return values


async def job_values(call: Call, job: ProviderJob, reply: Any = None) -> Values:
    """Return the placeholders' values for a call about an existing job."""
    uses_input = _uses_input(call)
    job_input = await job.load_input() if uses_input and job.load_input else None
    if uses_input and job_input is None and isinstance(call, ConfirmCall):
        # Without the input, the `match` rules would be skipped, and any item would confirm the write.
        raise Rejected("The job's input is no longer known, so its write cannot be confirmed.")
    named = {"model": job.model, "reference": job.reference} | ({"id": job.id} if job.id else {})
    return input_values(call, job_input) | _parts_named(call, "reply", reply) | named


def filled(template: Any, values: Values) -> Any:
    """A placeholder that stands alone keeps its value's type, and without a value its field is left out."""
    if isinstance(template, dict):
        return {name: value for name, part in template.items() if (value := filled(part, values)) is not UNSET}
    if isinstance(template, list):
        return [value for part in template if (value := filled(part, values)) is not UNSET]
    if not isinstance(template, str):
        return template
    if alone := _PLACEHOLDER.fullmatch(template):
        return values.get(alone[1], UNSET)
    return _PLACEHOLDER.sub(lambda it: as_text(required(it[1], values)), template)


def required(name: str, values: Values) -> Any:
    if values.get(name) is None:
        raise Refusal(400, "invalid_request", f"`{name}` is missing, and this action needs it.")
    return values[name]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def method_and_path(call: Call, values: Values) -> tuple[str, str]:
    method, _, target = call.call.partition(" ")
    path, _, query = target.partition("?")

    def segment(placeholder: re.Match[str]) -> str:
        text = as_text(required(placeholder[1], values))
        parts = text.split("/") if placeholder[0].startswith(("{+", "{model}")) else [text]
        if not all(part.strip(".") for part in parts):
            raise Refusal(400, "invalid_request", f"`{placeholder[1]}` is empty or only dots, so it names nothing.")
        return "/".join(quote(part, safe="") for part in parts)

    given = filled(dict(parse_qsl(query, keep_blank_values=True)), values)
    query = urlencode({name: as_text(value) for name, value in given.items() if value is not None})
    return method, _PLACEHOLDER.sub(segment, path) + (f"?{query}" if query else "")
