"""Printing for people and for programs. Text from callers and providers is never read as markup or escapes."""

import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from rich.progress import Progress

PROGRESS_LINE_SECONDS = 5

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    if isinstance(value, msgspec.Raw):
        value = bytes(value).decode()
    text = _CONTROL.sub(lambda control: ascii(control[0])[1:-1], "" if value is None else str(value))
    # A terminal that cannot show a letter must not end a command that has already paid.
    return text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


def tell(line: str) -> None:
    """Print a message for a person, on standard error. Standard output is kept for data."""
    print(end="", flush=True)  # In a pipe or a log, what was printed before would otherwise come later.
    print(line, file=sys.stderr, flush=True)


def print_json(items: Iterable[Any]) -> None:
    """Print one JSON object a line, in UTF-8 whatever the locale."""
    for item in items:
        sys.stdout.buffer.write(msgspec.json.encode(item) + b"\n")
        sys.stdout.flush()


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str = "", indent: str = "") -> None:
    """Print aligned columns. Nothing is wrapped or cut, so ids can be copied."""
    lines = [[plain(cell) for cell in row] for row in rows]
    if not lines:
        if empty:
            tell(empty)
        return
    if columns:
        lines.insert(0, [column.upper() for column in columns])
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    for line in lines:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_fields(fields: Mapping[str, object]) -> None:
    print_table((), [(name, value) for name, value in fields.items() if value is not None])


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    """Without a terminal, as in a job's log, the bars are drawn only at the end. Until then it prints lines."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    progress, done = Progress(*columns, console=Console(stderr=True), redirect_stdout=False), threading.Event()

    def print_lines() -> None:
        while not (progress.console.is_interactive or done.wait(PROGRESS_LINE_SECONDS)):
            for task in progress.tasks:
                if not task.finished:
                    tell(f"{task.description}: {task.completed:.0f}" + (f" of {task.total:.0f}" if task.total else ""))

    with progress:
        threading.Thread(target=print_lines, name="progress", daemon=True).start()
        try:
            yield progress
        finally:
            done.set()


def add_stage(progress: "Progress", name: str, total: int | None) -> Callable[[int], None]:
    """Add a bar, and return the function that advances it."""
    return partial(progress.advance, progress.add_task(name, total=total))


def print_above(progress: "Progress", line: str) -> None:
    """Print data. If it shares a terminal with the bars, they are drawn again below it."""
    if progress.console.is_interactive and sys.stdout.isatty():
        progress.console.out(line, highlight=False)
    else:
        print(line)
