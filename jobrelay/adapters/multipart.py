"""A multipart body that streams its files. httpx's own reads them with blocking calls."""

import secrets
from collections.abc import AsyncIterator, Mapping
from urllib.parse import quote

from jobrelay.adapters.types import InputFile
from jobrelay.net.http import Upload

_BRACKETS = "[]"  # As in file[].


def multipart(fields: Mapping[str, str | InputFile]) -> tuple[Upload, dict[str, str]]:
    """The body, and its header."""
    boundary = secrets.token_hex(16)
    parts: list[bytes | InputFile] = []
    for name, value in fields.items():
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{quote(name, _BRACKETS)}"'
        if isinstance(value, InputFile):
            head += f'; filename="{value.name}"\r\nContent-Type: {value.content_type}'
        parts += [f"{head}\r\n\r\n".encode(), value if isinstance(value, InputFile) else value.encode(), b"\r\n"]
    parts.append(f"--{boundary}--\r\n".encode())

    async def chunks() -> AsyncIterator[bytes]:
        for part in parts:
            if isinstance(part, bytes):
                yield part
            else:
                async for chunk in part.chunks():
                    yield chunk

    size = sum(len(part) if isinstance(part, bytes) else part.size for part in parts)
    return Upload(chunks(), size), {"Content-Type": f"multipart/form-data; boundary={boundary}"}
