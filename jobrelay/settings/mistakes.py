"""Says what is wrong with settings, and how to mend it. No value is repeated, as it may be a secret."""

import difflib
import re
import unicodedata
from collections.abc import Iterator
from types import NoneType
from typing import Any, get_args

from pydantic_core import ErrorDetails

from jobrelay.settings import Settings
from jobrelay.settings.root import account_shape

Table = dict[str, Any]

BACKSLASH = " Between double quotes a backslash starts an escape. Write a path with / or between single quotes."


def toml_hint(text: str, complaint: str) -> str:
    """Guess the mistake behind a TOML error. tomllib gives the position only in its message."""
    place = re.search(r"line (\d+), column (\d+)", complaint)
    if not place:
        return ""
    line, column = text.split("\n")[int(place[1]) - 1], int(place[2]) - 1
    if not (found := line[column:][:1]).isascii():
        return f" There is a {unicodedata.name(found, 'special character').lower()} there."
    if "\\" in line[:column]:
        return BACKSLASH
    if line.startswith("```"):
        return " Leave out the ``` lines, which are Markdown."
    if "twice" in complaint and ".targets]" in line:
        return " Each target starts with double brackets: [[routes.NAME.targets]]."
    if line.lstrip().startswith("[") and found in ("/", ":", "@"):
        return f' Quote a name that has a {found} in it, as in [[routes."owner/model".targets]].'
    if complaint.startswith("Invalid value"):
        return " Text goes between quotes, and true and false are in small letters."
    return ""


def unexpanded(tables: Table, section: tuple[str, ...] = ()) -> Iterator[str]:
    """Report values such as `${SECRET_KEY}`. Nothing expands them, so they would be secrets that anyone can guess."""
    for name, value in tables.items():
        place = (*section, name)
        if isinstance(value, dict):
            yield from unexpanded(value, place)
        elif isinstance(value, str) and re.fullmatch(r"\$\{[A-Z_][A-Z0-9_]*(:?[-?].*)?\}|\$[A-Z]+(_[A-Z0-9]+)+", value):
            yield f"{'.'.join(place)} names a variable, and settings expand none. Set {_variable(place)} instead."


def _variable(place: tuple[str, ...]) -> str:
    return re.sub(r"\W", "_", f"JOBRELAY_{'__'.join(place).upper()}")


def explain(section: tuple[str, ...], problem: ErrorDetails, tables: Table) -> str:
    place = section + tuple(str(part) for part in problem["loc"] if part != "[key]")
    name = ".".join(place)
    if problem["type"] == "extra_forbidden":
        return f"{name}: no such setting.{_suggest(place, tables)}"
    if problem["type"] == "missing":
        place += tuple(fields_at(place, tables)[:1])
        if "routes" in place[:1]:
            return f"{name}: missing."
        return f"{'.'.join(place)}: missing. Set it in the settings file, or as {_variable(place)}."
    if problem["type"] in ("model_type", "dict_type"):
        return f"{name}: must be a section, with single brackets: [{name}]."
    if problem["type"] == "tuple_type":
        return f"{name}: must be a list."
    if problem["type"] == "int_parsing" and "bytes" in place[-1]:
        return f"{name}: must be a whole number of bytes, with no unit, such as 10_000_000."
    if problem["type"] == "too_short":
        return f"{name}: must have at least {problem['ctx']['min_length']} characters."
    return f"{name}: {problem['msg'].removeprefix('Value error, ')}."


def _suggest(place: tuple[str, ...], tables: Table) -> str:
    """Suggest where an unknown setting belongs. In TOML, a line below a [section] header joins that section."""
    *section, name = place
    if section and name in Settings.model_fields:
        return " It belongs at the top of the file, above the first [section]."
    if len(section) > 2 and name in fields_at(place[:2], tables):
        return f" It belongs directly under [{'.'.join(place[:2])}], above that section's own sections."
    if len(section) == 2 and section[0] == "routes" and name in fields_at((*section, "targets", "0"), tables):
        return f" It belongs under [[routes.{section[1]}.targets]]."
    near = difflib.get_close_matches(name.lower(), fields_at(tuple(section), tables), n=1)
    if near:
        return f" Did you mean {near[0]}?"
    if len(section) == 2 and section[0] == "routes":
        return f' If the name of the route has a dot, quote it: [[routes."{section[1]}.{name}".targets]].'
    return ""


def fields_at(place: tuple[str, ...], tables: Table) -> list[str]:
    """Return the names of the settings in a section, the required ones first."""
    shape: Any = Settings
    for depth, part in enumerate(place):
        if depth == 1 and place[0] == "providers":
            shape = account_shape(tables.get("providers", {}).get(part))
        elif field := getattr(shape, "model_fields", {}).get(part):
            shape = field.annotation
            shape = get_args(shape)[0] if NoneType in get_args(shape) else shape
        else:
            shape = next((it for it in get_args(shape) if hasattr(it, "model_fields")), None)
    fields = getattr(shape, "model_fields", {})
    return sorted(fields, key=lambda name: not fields[name].is_required())
