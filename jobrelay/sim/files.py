"""What a simulator can serve as a download."""

import base64
import hashlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import msgspec

from jobrelay.sim.png import Png


class File(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def content_type(self) -> str: ...
    def pieces(self, start: int, stop: int) -> Iterator[bytes]: ...
    def read(self) -> bytes: ...
    def sha256(self) -> str: ...


class Blob(NamedTuple):
    """A file that is kept in memory."""

    name: str
    data: bytes
    content_type: str = "application/octet-stream"

    @property
    def size(self) -> int:
        return len(self.data)

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        yield self.data[start:stop]

    def read(self) -> bytes:
        return self.data

    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


def by_extension(name: str, mark: str, size: int) -> File:
    """Make weights, subtitles or an image, by the name's extension. `mark` makes the bytes unique."""
    if name.endswith(".safetensors"):
        header = msgspec.json.encode({"weight": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
        return Blob(mark, len(header).to_bytes(8, "little") + header + hashlib.shake_128(mark.encode()).digest(size))
    if name.endswith(".srt"):
        return Blob(mark, f"1\n00:00:00,000 --> 00:00:02,000\n{mark}\n".encode(), "text/plain")
    return Png(mark, size)


def as_base64(file: File) -> str:
    return base64.b64encode(file.read()).decode()


def as_data_uri(file: File) -> str:
    return f"data:{file.content_type};base64,{as_base64(file)}"
