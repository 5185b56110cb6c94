"""Finding the files in an output of any shape, and telling them from links that are part of an answer.

Providers move their files without notice, so a link is judged by its place and its looks, not by a list of hosts.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

from msgspec import Struct

from jobrelay.adapters.inline import is_base64_file, is_data_uri
from jobrelay.schemas.file_names import type_by_name

Path = tuple[str | int, ...]
# "api" is a URL that needs the account's key. "maybe" is fetched, and stays as it is unless it gives a file.
# "left" is never fetched, and the job reports it.
Kind = Literal["url", "api", "maybe", "left", "data_uri", "base64"]
_Place = Literal["file", "unknown", "answer", "tokens"]

_URL = re.compile(r"(https?://(?:[^\s/?#@]*@)?(\w[\w.-]*|\[[\w:.]+\])(?::\d+)?(/[^\t\r\n?#]*)?([?#]\S*)?)", re.I)
_URL_IN_TEXT = re.compile(r"https?://[^\s\"'<>()\\]+", re.I)
_SIGNED = re.compile(r"[?&](?:[\w-]{0,30}(?:sig|signature|expires?|token|jwt|auth_key|hmac)|se|exp)=", re.I)
_OBJECT_STORE = re.compile(
    r"(?:^|\.)(?:s3[\w.-]*\.amazonaws\.com|r2\.cloudflarestorage\.com|r2\.dev|storage\.googleapis\.com|cloudfront\.net"
    r"|blob\.core\.windows\.net|digitaloceanspaces\.com|backblazeb2\.com|wasabisys\.com|aliyuncs\.com|myqcloud\.com"
    r"|volces\.com|vercel-storage\.com)$"
)
_EXAMPLE_HOST = re.compile(r"(?:www\.)?example\.(?:com|org|net)")
# A provider may echo one of our own signed links, whose token is scrubbed by now.
_OUR_LINK = re.compile(r"/v1/links/ast_\w+\.\d+\.scrubbed/")
_FILE_KEY = re.compile(
    r"image|img|video|audio|file|mesh|weights|output|result|sample|asset|artifact|thumbnail|download|mask|frame", re.I
)
_ANSWER_KEY = re.compile(r"citation|source|reference|annotation|search|^(?:links?|href|website|homepage|prompt)$", re.I)
_BARE_KEYS = ("url", "uri", "urls")
_FILE_FIELDS = ("content_type", "mime_type", "file_name", "filename", "file_size", "width")
_PAGE_FIELDS = ("title", "snippet")


class OutputFile(Struct, frozen=True, gc=False):
    path: Path
    kind: Kind
    text: str
    name: str | None = None  # What the output itself calls the file.
    is_incidental: bool = False  # The result is complete without this file, so losing it does not fail the job.


def find_files(
    output: Any, is_file_host: Callable[[str], bool] = lambda host: False, named: Path | None = None
) -> list[OutputFile]:
    """Return the files in order. If the settings say that this value holds files, `named` is its path."""
    finder = _Finder(is_file_host, is_named=named is not None)
    finder.walk(output, named or (), "file", None)
    return finder.found


def holds_files(output: Any) -> bool:
    return any(file.kind != "left" for file in find_files(output))


class _Finder:
    def __init__(self, is_file_host: Callable[[str], bool], *, is_named: bool) -> None:
        self.found: list[OutputFile] = []
        self._is_file_host = is_file_host
        self._is_named = is_named

    def walk(self, value: Any, path: Path, place: _Place, name: str | None) -> None:
        if isinstance(value, str):
            self._read(value, path, place, name)
        elif isinstance(value, list):
            place = _place_in_list(value, place)
            for index, item in enumerate(value):
                self.walk(item, (*path, index), place, None)
            if place == "tokens":
                self._note_links_in("".join(value), path)
        elif isinstance(value, dict):
            given = value.get("file_name") or value.get("filename")
            for key, item in value.items():
                self._note_links_in(key, path)
                if isinstance(item, str | list | dict):
                    name = given if key in _BARE_KEYS and isinstance(given, str) else None
                    self.walk(item, (*path, key), _place_under(key, value, place), name)

    def _read(self, text: str, path: Path, place: _Place, name: str | None) -> None:
        if url := _whole_url(text):
            if kind := self._kind_of(url, place):
                self.found.append(OutputFile(path, kind, url[1], name))
        elif is_data_uri(text):
            self.found.append(OutputFile(path, "data_uri", text, name))
        elif is_base64_file(text):
            self.found.append(OutputFile(path, "base64", text, name))
        elif place != "tokens":
            self._note_links_in(text, path)

    def _kind_of(self, url: re.Match[str], place: _Place) -> Kind | None:
        host, url_path = url[2].lower(), url[3] or ""
        if _OUR_LINK.search(url_path):
            return None
        is_own = len(url_path) > 1 and self._is_file_host(host)
        if self._is_named or (is_own and place in ("file", "unknown")):
            return "url"
        is_signed, has_extension = bool(_SIGNED.search(url[4] or "")), type_by_name(url_path) is not None
        is_in_store = bool(_OBJECT_STORE.search(host))
        if place in ("answer", "tokens"):
            if (is_own and (has_extension or is_signed)) or (is_signed and place == "answer"):
                return "maybe"
            return "left" if is_own or is_signed or has_extension or is_in_store else None
        is_evident = is_signed or is_in_store or (has_extension and place == "file")
        if is_evident and " " not in url_path and not _EXAMPLE_HOST.fullmatch(host):
            return "url"
        return "maybe" if is_evident or has_extension or place == "file" else "left"

    def _note_links_in(self, text: str, path: Path) -> None:
        """Text is never changed, so a link inside it that will expire can only be reported."""
        for link in _URL_IN_TEXT.findall(text) if "://" in text else ():
            url = _URL.fullmatch(link.rstrip(".,;:!?]*`"))
            is_expiring = url and (_SIGNED.search(url[4] or "") or (url[3] and self._is_file_host(url[2].lower())))
            if url and is_expiring and not _OUR_LINK.search(link):
                self.found.append(OutputFile(path, "left", url[1]))


def _whole_url(text: str) -> re.Match[str] | None:
    """With a space in it, a string is one URL only if it ends like a file's name or a signed link."""
    url = _URL.fullmatch(text.strip()) if len(text) < 10_000 else None
    if url is None or " " not in (url[3] or ""):
        return url
    return url if (type_by_name(url[3]) or _SIGNED.search(url[4] or "")) and "://" not in url[3] else None


def _place_in_list(items: list[Any], outer: _Place) -> _Place:
    """Treat a list of strings as a language model's tokens if some of them start or end with whitespace."""
    words = (item for item in items if isinstance(item, str) and not item.lstrip().startswith(("http", "data:")))
    if any(word != word.strip() for word in words) and all(isinstance(item, str) for item in items):
        return "tokens"
    return outer


def _place_under(key: str, holder: dict[str, Any], outer: _Place) -> _Place:
    if key in _BARE_KEYS and any(field in holder for field in _FILE_FIELDS):
        return "file"
    if outer == "answer" or (_ANSWER_KEY.search(key) and not key.lower().startswith("resource")):
        return "answer"
    if key in _BARE_KEYS:
        is_media = (type_by_name(str(holder[key])) or "").startswith(("image/", "audio/", "video/"))
        return "answer" if any(field in holder for field in _PAGE_FIELDS) and not is_media else outer
    return "file" if _FILE_KEY.search(key) else "unknown"


def values_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every value at any depth, with its place. A container comes before what it holds."""
    yield path, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from values_in(item, (*path, key))


def replace_at(output: Any, path: Path, value: Any) -> Any:
    """Put `value` at `path`, in place where the output is a container, and return the output."""
    if not path:
        return value
    holder = output
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return output
