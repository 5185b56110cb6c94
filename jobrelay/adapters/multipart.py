"""A multipart body that streams its files, with a known length.

aiohttp gives a streamed part no length. So urllib3 encodes the form with a placeholder for each file's content, and
the content is streamed in its place.
"""

import secrets
from collections.abc import AsyncIterator, Mapping

from urllib3 import encode_multipart_formdata

from jobrelay.adapters.types import InputFile
from jobrelay.net.http import Upload


def multipart(fields: Mapping[str, str | InputFile]) -> tuple[Upload, dict[str, str]]:
    """Return the body and its Content-Type header."""
    placeholder, files = secrets.token_bytes(16), [it for it in fields.values() if isinstance(it, InputFile)]
    form, content_type = encode_multipart_formdata(
        {name: it if isinstance(it, str) else (it.name, placeholder, it.content_type) for name, it in fields.items()}
    )
    *before_files, end = form.split(placeholder)

    async def chunks() -> AsyncIterator[bytes]:
        for before, file in zip(before_files, files, strict=True):
            yield before
            async for chunk in file.chunks():
                yield chunk
        yield end

    return Upload(chunks(), len(form) + sum(it.size - len(placeholder) for it in files)), {"Content-Type": content_type}
