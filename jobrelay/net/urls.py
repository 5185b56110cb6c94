"""Parses the URL of an outbound call once, so that the host that is checked is the host that is called.

yarl's own parsing rewrites escapes, which would break a signed link. Here only what cannot be sent is escaped.
"""

import re
from functools import lru_cache
from urllib.parse import quote

from yarl import URL

URL_CHARS_MAX = 65_536

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_PARTS = re.compile(r"(?:([A-Za-z][A-Za-z0-9+.-]*):)?(?://(?:[^/?#]*@)?([^/?#]*))?([^?#]*)(?:\?([^#]*))?")
_AUTHORITY = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[^:\[\]]*)(:[0-9]*)?")
# These are the sets that a browser escapes.
_UNSAFE_IN_PATH = re.compile(r'[^!-~]+|["<>`{}]')
_UNSAFE_IN_QUERY = re.compile(r'[^!-~]+|["<>]')


@lru_cache(maxsize=1024)
def parse_url(url: str) -> URL:
    """The URL without its user, password and fragment. Raises `ValueError`."""
    parts = _PARTS.match(url)
    if parts is None or len(url) > URL_CHARS_MAX or _CONTROL.search(url):
        raise ValueError("The URL is not valid.")
    scheme, authority, path, query = parts.groups("")
    path, query = _UNSAFE_IN_PATH.sub(_escaped, path), _UNSAFE_IN_QUERY.sub(_escaped, query)
    # A join resolves `.` and `..` in the path.
    return _origin(scheme, authority).join(URL.build(path=path, query_string=query, encoded=True))


def _escaped(unsafe: re.Match[str]) -> str:
    return quote(unsafe[0])


@lru_cache(maxsize=1024)
def _origin(scheme: str, authority: str) -> URL:
    if not _AUTHORITY.fullmatch(authority):
        raise ValueError("The URL's host or port is not valid.")
    if not authority:
        return URL.build(scheme=scheme.lower())
    origin = URL(f"{scheme}://{authority}" if scheme else f"//{authority}")
    # Decoding raises for a name that is not valid IDNA, and encoding for a label that is empty or too long.
    if origin.explicit_port == 0 or not origin.host or not host_in(origin).encode("idna"):
        raise ValueError("The URL's host or port is not valid.")
    return origin


def host_in(url: URL) -> str:
    """The host as it is looked up: in lower case and ASCII, without brackets. Empty if there is none."""
    return url.raw_host or ""
