"""What a simulator can serve as a download."""

import base64
import hashlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol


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


def as_base64(file: File) -> str:
    return base64.b64encode(file.read()).decode()


def as_data_uri(file: File) -> str:
    return f"data:{file.content_type};base64,{as_base64(file)}"
