"""Finding the files in an output of any shape."""

import binascii
import re
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

# A string is a file only if all of it is one. A URL inside other text stays text.
_URL = re.compile(r"https?://[^\s/?#]+(?:[/?#]\S*)?", re.IGNORECASE)
_DATA_URI = re.compile(r"data:(?:(?:[\w.+-]+/[\w.+-]+)(?:; ?[^,;]{1,100}){0,8}|;base64),", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{64}[A-Za-z0-9+/\r\n]*={0,2}\s*")
# Bare base64 is a file only where it opens with a signature too long to be chance.
_MEDIA = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xef]|GIF8[79]a|RIFF....(?:WEBP|WAVE)|\0\0..ftyp|%PDF-|ID3[\x02-\x04]\0"
    rb"|OggS\0|fLaC\0|\x1aE\xdf\xa3|glTF\x02|PK\x03\x04",
    re.DOTALL,
)

Path = tuple[str | int, ...]


class OutputFile(Struct, frozen=True, gc=False):
    path: Path
    kind: Literal["url", "data_uri", "base64", "api"]  # "api" is a URL that needs the account's key.
    text: str


def find_files(output: Any, path: Path = ()) -> list[OutputFile]:
    """`path` is where this value stands in the whole output."""
    return list(_walk(output, path))


def _walk(value: Any, path: Path) -> Iterator[OutputFile]:
    if isinstance(value, str):
        if _URL.fullmatch(value):
            yield OutputFile(path, "url", value)
        elif _DATA_URI.match(value):
            yield OutputFile(path, "data_uri", value)
        elif _BASE64.fullmatch(value) and _MEDIA.match(binascii.a2b_base64(value[:64])):
            yield OutputFile(path, "base64", value)
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*path, key))


def replace_at(output: Any, path: Path, value: Any) -> Any:
    """Put `value` at `path`, in place where the output is a container, and return the output."""
    if not path:
        return value
    holder = output
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return output
