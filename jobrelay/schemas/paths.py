"""JSONPath (RFC 9535), the one way in which settings and requests point into JSON."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import UNSET

PATH_CHARS_MAX = 500

Place = tuple[str | int, ...]

_PLAIN_KEY = re.compile(r"[A-Za-z_]\w*", re.ASCII)


@lru_cache(maxsize=1024)
def _compiled(path: str) -> Any:
    import jsonpath  # Most processes never need it.

    try:
        return jsonpath.compile(path, strict=True)
    except (jsonpath.JSONPathError, RecursionError) as error:
        raise ValueError(f"must be a JSONPath such as $.images[0].url ({getattr(error, 'message', error)})") from None


def checked_path(path: str) -> str:
    if len(path) > PATH_CHARS_MAX:
        raise ValueError(f"must be a JSONPath of at most {PATH_CHARS_MAX} characters")
    _compiled(path)
    return path


def is_path(value: object) -> bool:
    return isinstance(value, str) and (value == "$" or value.startswith(("$.", "$[")))


def is_singular(path: str) -> bool:
    return bool(_compiled(path).singular_query())


def matches(path: str, document: Any) -> list[tuple[Place, Any]]:
    """Return the location and the value of each match."""
    if not isinstance(document, dict | list):
        return [((), document)] if path == "$" else []  # The library would parse a string as JSON.
    return [(tuple(match.parts), match.obj) for match in _compiled(path).finditer(document)]


def select(path: str, document: Any) -> Any:
    """Return one value, or a list if the path can match several, or UNSET if nothing matches."""
    values = [value for _, value in matches(path, document)]
    return UNSET if not values else values[0] if is_singular(path) else values


def json_path(place: Place) -> str:
    steps = (
        f".{step}" if isinstance(step, str) and _PLAIN_KEY.fullmatch(step) else msgspec.json.encode([step]).decode()
        for step in place
    )
    return "$" + "".join(steps)


def places_of(texts: Collection[str], document: Any, place: Place = ()) -> Iterator[Place]:
    """Yield each place in the document that holds one of these strings."""
    if isinstance(document, dict | list):
        for key, item in document.items() if isinstance(document, dict) else enumerate(document):
            yield from places_of(texts, item, (*place, key))
    elif isinstance(document, str) and document in texts:
        yield place
