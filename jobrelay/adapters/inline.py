"""Files that come inside the output: `data:` URIs and bare base64. What is not plainly one stays text."""

import binascii
import re
from urllib.parse import unquote_to_bytes

# A string this short may be a placeholder. If it is a file after all, leaving it in the output loses nothing.
_SHORT_CHARS = 128

_HEADER = re.compile(r"data:(?:([\w.+-]+/[\w.+-]+)(?:; ?[^,;]{1,100}){0,8}|;base64),", re.I | re.A)
_BASE64_IN_URI = re.compile(r"(?:[A-Za-z0-9+/_\r\n-]++|%2[BbFf]|%0[AaDd])++(?:=|%3[Dd]|%0[AaDd]|\s)*+")
_TEXT_IN_URI = re.compile(r"(?=.*?[A-Za-z0-9])[!#-;=?-Z^-z~]++|\s*+<(?s:.*)</svg>\s*")
_BARE_BASE64 = re.compile(r"[A-Za-z0-9+/]{64}[A-Za-z0-9+/\r\n]*={0,2}\s*")
# These file signatures are too long to match by chance.
_MEDIA = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xef]|GIF8[79]a|RIFF....(?:WEBP|WAVE)|\0\0..ftyp|%PDF-|ID3[\x02-\x04]\0"
    rb"|OggS\0|fLaC\0|\x1aE\xdf\xa3|glTF\x02|PK\x03\x04|\s*<(?:\?xml|svg)",
    re.DOTALL,
)
_PLAIN_TEXT = re.compile(rb"[\t\n\r -~]+")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_uri(text: str) -> bool:
    """Whether the whole text is a `data:` URI that holds a file. Prose and placeholders may begin like one."""
    header = _HEADER.match(text)
    if header is None or not (_BASE64_IN_URI if _is_base64(header) else _TEXT_IN_URI).fullmatch(text, header.end()):
        return False
    if len(text) - header.end() >= _SHORT_CHARS:
        return True
    content, media_type = decode_inline(text)
    is_text = (media_type or "").lower().startswith(("text/", "application/json"))
    return content is not None and bool(_PLAIN_TEXT.fullmatch(content) if is_text else _MEDIA.match(content))


def is_base64_file(text: str) -> bool:
    return bool(_BARE_BASE64.fullmatch(text) and _MEDIA.match(binascii.a2b_base64(text[:64])))


def decode_inline(text: str) -> tuple[bytes | None, str | None]:
    """Return the file's bytes, or None if its base64 is broken, and its declared type."""
    header = _HEADER.match(text)
    if header is None:
        return _from_base64(text.encode()), None
    content = unquote_to_bytes(text[header.end() :])
    return _from_base64(content) if _is_base64(header) else content, header[1]


def _is_base64(header: re.Match[str]) -> bool:
    return header[0].lower().endswith("base64,")


def _from_base64(encoded: bytes) -> bytes | None:
    bare = encoded.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(bare + b"=" * (-len(bare) % 4), strict_mode=True)
    except binascii.Error:
        return None
