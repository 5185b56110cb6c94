"""Cuts lists into pages."""

from collections.abc import Callable
from typing import TypeVar

from jobrelay.schemas.views import Page

Item = TypeVar("Item")


def page_of(found: list[Item], limit: int, cursor_of: Callable[[Item], object] = str) -> Page[Item]:
    """`found` was read with a limit of `limit + 1`. The extra item only shows that another page follows."""
    return Page(found[:limit], str(cursor_of(found[limit - 1])) if len(found) > limit else None)
