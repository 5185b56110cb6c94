"""Files that come inside the output: `data:` URIs and bare base64."""

import binascii
from urllib.parse import unquote_to_bytes

from jobrelay.adapters.outputs import OutputFile
from jobrelay.finalizer.media import label
from jobrelay.finalizer.problems import FileRefused

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode_inline(file: OutputFile) -> tuple[bytes, str | None]:
    """The file's bytes, and the type that it was labelled with."""
    if file.kind == "base64":
        return _from_base64(file.text.encode()), None
    header, _, data = file.text[len("data:") :].partition(",")
    content = unquote_to_bytes(data)
    return _from_base64(content) if header.lower().endswith("base64") else content, label(header)


def _from_base64(encoded: bytes) -> bytes:
    bare = encoded.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(bare + b"=" * (-len(bare) % 4), strict_mode=True)
    except binascii.Error as error:
        raise FileRefused(f"An inline file is not valid base64: {error}.") from None
