"""Reads a provider's file of exchanges.

A body is JSON in which `$name` stands for a value. A string that is one `$name` keeps that value's type, and a list
whose only item holds `$file` or `$base64` has that item once for each of the job's files.
"""

import tomllib
from collections.abc import Callable, Mapping
from importlib.resources import files
from string import Template
from typing import Any, Literal

import msgspec
from msgspec import Struct

from jobrelay.sim.traits import Traits

Values = Mapping[str, object]


class Exchange(Struct, frozen=True, forbid_unknown_fields=True):
    request: str  # A method and a route under `base_path`. In a route, `{key}` is the random part of the job's id.
    reply: str = ""  # By default, the job as a status read shows it.


class Error(Struct, frozen=True, forbid_unknown_fields=True):
    body: str
    status: int | None = None  # Set if the provider uses another status than the one that this error is listed under.


class Book(Struct, frozen=True, forbid_unknown_fields=True):
    model: str
    base_path: str
    input: str
    traits: Traits
    create: Exchange
    read: Exchange
    # A job's body, by its status. A status that has none is shown as `processing` is.
    views: dict[str, str]
    # An error's body, by its status. `other` serves the rest.
    errors: dict[str, Error]
    words: dict[str, str] = {}
    id: str = "$key"
    auth: Literal["key", "jwt", "oauth"] = "key"
    # The headers that every call needs, with `$token` for the key.
    headers: dict[str, str] = msgspec.field(default_factory=lambda: {"Authorization": "Bearer $token"})
    job_view: str = '"$job"'  # What a read wraps the job's body in.
    id_field: str | None = None  # Set if a read names its job in this field of its body.
    webhook_field: str | None = None
    webhook_body: str = '"$job"'
    cancel: Exchange | None = None
    listing: Exchange | None = None
    download: Exchange | None = None  # Its `reply`, if any, is the file's text.
    download_link: str = ""
    refuses_with_200: bool = False  # With the switch `other_error_bodies`, a 4xx comes as a 200.


def read_book(name: str) -> Book:
    return msgspec.convert(tomllib.loads(files(__package__).joinpath(f"{name}.toml").read_text("utf-8")), Book)


def body_of(text: str, values: Values, each_file: Callable[[], list[Values]] = list) -> Any:
    def filled(part: Any, values: Values) -> Any:
        if isinstance(part, dict):
            return {name: filled(item, values) for name, item in part.items()}
        if isinstance(part, list) and len(part) == 1 and any(it in str(part) for it in ("$file", "$base64")):
            return [filled(part[0], {**values, **file}) for file in each_file()]
        if isinstance(part, list):
            return [filled(item, values) for item in part]
        if not isinstance(part, str):
            return part
        template = Template(part)
        return values.get(part[1:]) if template.get_identifiers() == [part[1:]] else template.substitute(values)

    return filled(msgspec.json.decode(text), values)
