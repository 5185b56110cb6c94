"""Reads a job list that a spreadsheet has saved as CSV, and gives each row as the JSON of a request.

A cell has no type, and a wrong guess would be paid for. So a cell that could mean two things is an error.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise, zip_longest
from typing import Any, TextIO

import msgspec

from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.requests import KeyedJobRequest

DELIMITERS = ",;\t|"
HEADER_ROWS_MAX = 20  # Titles and notes may stand above the header.
CELL_CHARS_MAX = 2**31 - 1

_IDENTITIES = {("key",), ("source", "id"), ("provider_job_id",)}
_NOT_TEXT = {("metadata",), ("source", "version"), ("deadline_seconds",), ("shadow_safe",), ("priority",), ("after",)}
_SWITCHES = dict.fromkeys(("true", "wahr", "vrai", "verdadero"), True) | dict.fromkeys(
    ("false", "falsch", "faux", "falso"), False
)
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")
# A spreadsheet shows, and saves, a number of twelve digits or more like this.
_ROUNDED = re.compile(r"-?[0-9]([.,][0-9]+)?E\+(1[1-9]|[2-9][0-9])")
_FORMATTED = re.compile(r"[-+\u2212($€£¥\s]*[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?[-%)$€£¥\s]*")
_FORMULA_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)


@dataclass
class _Column:
    title: str
    path: tuple[str, ...]
    declared: str  # `text`, `json`, or empty where the cells decide.
    first: tuple[int, str, str] | None = None  # The line, the kind and the text of its first value.

    def value(self, number: int, cell: str, delimiter: str) -> Any:
        if _FORMULA_ERROR.fullmatch(cell):
            raise self._wrong(cell, "is a formula's error")
        if _ROUNDED.fullmatch(cell):
            raise self._wrong(cell, "has lost digits in the spreadsheet. Format the column as text, and enter it again")
        if self.declared == "text":
            return cell
        if self.declared == "json":
            if (value := _json(cell)) is None:
                raise self._wrong(cell, "is not JSON")
            return value
        kind, value = self._guess(cell, delimiter)
        first_number, first_kind, first_cell = self.first = self.first or (number, kind, cell)
        if kind != first_kind:
            other = f"line {first_number} has {first_kind} there: {first_cell[:40]!r}"
            fix = f"Name the column `{self.title}:text` or `{self.title}:json`, or correct the cell"
            raise self._wrong(cell, f"is {kind}, and {other}. {fix}")
        return value

    def _guess(self, cell: str, delimiter: str) -> tuple[str, Any]:
        if cell.lower() in _SWITCHES:
            return "true or false", _SWITCHES[cell.lower()]
        # Where commas separate the cells, a dot is always a decimal point.
        if _GROUPED.fullmatch(cell) and ("," in cell or delimiter != ","):
            whole, decimal = re.sub("[.,]", "", cell), cell.replace(",", ".")
            raise self._wrong(cell, f"may have thousands or decimals. Write {whole} or {decimal}0")
        digits = cell.replace(",", ".").replace("\u2212", "-")
        if _NUMBER.fullmatch(digits) and ("," not in cell or delimiter != ","):
            return "a number", msgspec.Raw(re.sub(r"\.0+$", "", digits))
        if _FORMATTED.fullmatch(cell):
            raise self._wrong(
                cell, f"is no plain number. Write one such as 1234.5, or name the column `{self.title}:text`"
            )
        if cell[0] in "[{" and (value := _json(cell)):
            return "JSON", value
        return "text", cell

    def _wrong(self, cell: str, problem: str) -> JobrelayError:
        return JobrelayError(f"{cell[:40]!r} under `{self.title}` {problem}.")


def _json(cell: str) -> msgspec.Raw | None:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(cell, type=msgspec.Raw)
    return None


def _column(heading: str) -> _Column | None:
    """A name that is not a request's is the input's. `Aspect Ratio` is `aspect_ratio`, and `promptText` stays."""
    title, declared = heading, ""
    if typed := re.fullmatch(r"(.*?)\s*:\s*(text|json)", heading, re.IGNORECASE | re.DOTALL):
        title, declared = typed[1], typed[2].lower()
    if not title:
        return None
    first, *rest = (title.lower() if title.isupper() else title).split(".")
    if (name := re.sub(r"\s+", "_", first.lower())) not in KeyedJobRequest.__struct_fields__:
        path = ("input", name if first.istitle() or len(first.split()) > 1 else first, *rest)
    else:
        path = (name, *(rest if name in ("input", "metadata") else map(str.lower, rest)))
    is_text = path[0] != "input" and path not in _NOT_TEXT
    return _Column(title, path, declared or ("text" if is_text else ""))


def _rows(file: TextIO, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Rows are numbered as the spreadsheet shows them, although a cell may hold line breaks."""
    file.seek(0)
    number = 0
    try:
        for number, cells in enumerate(csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True), 1):
            yield number, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise JobrelayError(f"Line {number + 1} of {file.name} is not CSV ({error}). Check its quotes.") from None


def _find_header(file: TextIO) -> tuple[int, str, list[str]]:
    """The header is the first row that names the jobs' identity. It also shows which delimiter the file has."""
    found = []
    for delimiter in DELIMITERS:
        with suppress(JobrelayError):
            for number, cells in islice(_rows(file, delimiter), HEADER_ROWS_MAX):
                if len(cells) > 1 and any(it and it.path in _IDENTITIES for it in map(_column, cells)):
                    found.append((number, delimiter, cells))
                    break
    if found:
        return min(found)
    file.seek(0)
    if (first := _column(file.readline().strip())) and first.path == ("provider_job_id",):
        return 1, ",", [first.title]
    raise JobrelayError(
        f"{file.name} has no header with a column `key` or `source.id`, which keeps a rerun from paying twice. "
        "It must be CSV, or have one JSON object a line."
    )


def requests_in(file: TextIO) -> Iterator[tuple[int, str | JobrelayError]]:
    """Yield each row's number, and its request or what is wrong with it."""
    csv.field_size_limit(CELL_CHARS_MAX)
    header_number, delimiter, header = _find_header(file)
    columns = [_column(heading) for heading in header]
    named = sorted((it for it in columns if it and it.title[0] != "#"), key=lambda it: it.path)
    for one, other in pairwise(named):
        if other.path[: len(one.path)] == one.path:
            raise JobrelayError(f"The columns `{one.title}` and `{other.title}` of {file.name} set the same field.")
    for number, cells in islice(_rows(file, delimiter), header_number, None):
        if any(cells) and cells != header:
            try:
                yield number, _request(number, columns, cells, delimiter)
            except JobrelayError as error:
                yield number, error


def _request(number: int, columns: list[_Column | None], cells: list[str], delimiter: str) -> str:
    if _TOTAL.fullmatch(first := next(filter(None, cells))):
        raise JobrelayError("It looks like a row of totals. Remove it.")
    request: dict[str, Any] = {}
    for column, cell in zip_longest(columns, cells):
        if cell and column is None:
            raise JobrelayError(
                f"{cell[:40]!r} is in a column with no name. Name it, or quote a cell with a delimiter."
            )
        if cell and column and not column.title.startswith("#"):
            place = request
            for name in column.path[:-1]:
                place = place.setdefault(name, {})
            place[column.path[-1]] = column.value(number, cell, delimiter)
    # Such a row is a note, or was left unfinished. It must not be paid for with the input of `--input`.
    if not {"input", "provider_job_id"} & set(request) and any(it and it.path[0] == "input" for it in columns):
        raise JobrelayError(f"It has no input. If {first[:40]!r} is a note and not a job, remove the row.")
    return msgspec.json.encode(request).decode()
