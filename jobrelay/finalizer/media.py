"""Detects a file's type from its bytes. Providers mislabel files, so a declared type is only the fallback."""

import codecs
import re

import filetype

HEAD_BYTES = 2048
UNKNOWN = "application/octet-stream"

_MEDIA_TYPE = re.compile(r"[a-z0-9][\w.+-]{0,62}/[a-z0-9][\w.+-]{0,126}", re.ASCII)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_PROLOGUE = rb"(?:\xef\xbb\xbf)?\s*+(?:<\?xml[^>]*>\s*+)?(?:<!--.*?-->\s*+)*+"
_TEXT_FORMATS = (
    (re.compile(_PROLOGUE + rb"<(?:!doctype\s+svg|svg)\b", re.IGNORECASE | re.DOTALL), "image/svg+xml"),
    (
        re.compile(_PROLOGUE + rb"<(?:!doctype\s+html|html|head|body)\b", re.IGNORECASE | re.DOTALL),
        "text/html",
    ),
    (re.compile(rb"%PDF-"), "application/pdf"),
)
_BINARY_MEDIA = ("image/", "audio/", "video/")
# filetype uses older names for these types than browsers and other APIs do.
_USUAL_NAMES = {"audio/x-wav": "audio/wav", "audio/x-flac": "audio/flac"}


def label(content_type: str | None) -> str | None:
    """Return the media type without its parameters, or None if it is unknown or not safe in a header."""
    bare = (content_type or "").partition(";")[0].strip().lower()
    return bare if _MEDIA_TYPE.fullmatch(bare) and bare != UNKNOWN else None


def claims_media(declared: str | None) -> bool:
    return declared is not None and declared.startswith(_BINARY_MEDIA)


def sniff(head: bytes, declared: str | None) -> str:
    fallback = None if claims_media(declared) else declared
    if _is_text(head):
        # Check for text first, because some binary signatures are two letters that prose may start with.
        known = (media_type for pattern, media_type in _TEXT_FORMATS if pattern.match(head))
        return next(known, fallback or "text/plain") if head else fallback or UNKNOWN
    found: str | None = filetype.guess_mime(head)
    return _USUAL_NAMES.get(found, found) if found else fallback or UNKNOWN


def _is_text(head: bytes) -> bool:
    if _CONTROL.search(head):
        return False
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True
