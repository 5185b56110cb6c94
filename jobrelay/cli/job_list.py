"""Reads a file of requests: JSON Lines, or CSV."""

import codecs
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from jobrelay.cli.job_sheet import requests_in
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.identity import check_caller_key, request_hash, request_key
from jobrelay.schemas.inputs import check_after_marks, referenced_assets
from jobrelay.schemas.requests import JobRequest, complete_request
from jobrelay.schemas.text import json_text

PROBLEMS_SHOWN_MAX = 20
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # How .xlsx, .ods and .xls files start.


class Line(NamedTuple):
    number: int
    request: JobRequest
    key: str | None


def check_file(path: Path, defaults: Mapping[str, Any]) -> int:
    """Count the requests. Any bad line refuses the whole file, before anything is paid."""
    problems, count = [], 0
    first_with_key: dict[tuple[str, str], tuple[int, str]] = {}
    for number, text in _texts(path):
        count += 1
        try:
            line = _parse(number, text, defaults)
            digest = request_hash(line.request)
            referenced_assets(json_text(line.request.input))  # This raises if a file reference is malformed.
            check_after_marks(json_text(line.request.input), has_after=line.request.after is not None)
            first, first_digest = first_with_key.setdefault(request_key(line.request, line.key), (number, digest))
            if first_digest != digest:
                raise JobrelayError(f"It has the key of line {first}, with another request.")
        except (JobrelayError, RecursionError) as error:
            problems.append(f"  line {number}: {error}")
    if problems:
        more = len(problems) - PROBLEMS_SHOWN_MAX
        shown = problems[:PROBLEMS_SHOWN_MAX] + ([f"  and {more} more"] if more > 0 else [])
        raise JobrelayError(f"Nothing was submitted, because of these lines in {path}:\n" + "\n".join(shown))
    if not count:
        raise JobrelayError(f"{path} holds no requests.")
    return count


def read_file(path: Path, defaults: Mapping[str, Any]) -> Iterator[Line]:
    return (_parse(number, text, defaults) for number, text in _texts(path))


def _texts(path: Path) -> Iterator[tuple[int, str | JobrelayError]]:
    if path.exists() and not path.is_file():
        raise JobrelayError(f"{path} is not a regular file. It is read twice: once to check it, once to submit it.")
    try:
        with path.open("rb") as binary:
            start = binary.read(4)
        if start in _WORKBOOKS:
            raise JobrelayError(f"{path} is a workbook. Save its sheet as CSV UTF-8.")
        is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig") as file:
            first = next(filter(None, map(str.strip, file)), "{")[0]
            file.seek(0)
            if path.suffix.lower() in (".csv", ".tsv") or (first not in "[{" and path.suffix != ".jsonl"):
                yield from requests_in(file)
            elif first == "[":
                raise JobrelayError(f"{path} starts as a JSON array. Write one object a line, as `jq -c '.[]'` does.")
            else:
                yield from ((number, text) for number, text in enumerate(file, 1) if text.strip())
    except OSError as error:
        raise JobrelayError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise JobrelayError(f"{path} is not UTF-8. Save it as UTF-8, or from a spreadsheet as CSV UTF-8.") from None


def _parse(number: int, text: str | JobrelayError, defaults: Mapping[str, Any]) -> Line:
    if isinstance(text, JobrelayError):
        raise text
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        key = msgspec.json.decode(fields.pop("key", b"null"))
        request = msgspec.json.decode(msgspec.json.encode(_filled_in(fields, defaults)), type=JobRequest)
    except msgspec.ValidationError as error:
        raise JobrelayError(f"{error}.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise JobrelayError(f"{error}{_quote_at(text, str(error))}. Each line must be one whole JSON object.") from None
    if key is None and not (request.source or request.provider_job_id):
        raise JobrelayError("It needs a `key` or a `source`, so that a rerun cannot pay twice.")
    if type(key) not in (str, int, type(None)):
        raise JobrelayError("Its `key` must be text or a whole number.")
    complete_request(request)
    return Line(number, request, None if key is None else check_caller_key(str(key)))


def _filled_in(fields: dict[str, msgspec.Raw], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the options as defaults. A line's route overrides a default provider and model, and the reverse."""
    given = {name for name, value in fields.items() if bytes(value) != b"null"}
    displaced = {"provider", "model"} if "route" in given else {"route"} if given & {"provider", "model"} else set()
    return {name: value for name, value in defaults.items() if name not in displaced} | fields


def _quote_at(text: str, complaint: str) -> str:
    """Quote the text at the byte offset in msgspec's error, which is easier to find than the offset."""
    place = re.search(r"\(byte (\d+)\)", complaint)
    rest = text.encode()[int(place[1]) :].decode(errors="ignore").rstrip("\n") if place else ""
    return f", at {rest[:20]!r}" if rest else ""
