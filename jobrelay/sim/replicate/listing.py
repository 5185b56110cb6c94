"""One page of an account's predictions, newest first."""

import base64
from bisect import bisect_left
from collections.abc import Callable, Mapping
from datetime import datetime
from operator import attrgetter
from urllib.parse import urlencode

from jobrelay.sim.refusal import invalid, moment_of
from jobrelay.sim.replicate.prediction import Prediction

PAGE_SIZE = 100


def list_page(
    oldest_first: list[Prediction],
    newest: datetime,
    query: Mapping[str, str],
    url: str,
    view: Callable[[Prediction], object],
) -> dict[str, object]:
    """A cursor counts from the oldest prediction, so new ones do not shift the pages."""

    def count_before(moment: datetime) -> int:
        return bisect_left(oldest_first, moment, key=attrgetter("created_at"))

    def link(position: int) -> str:
        cursor = base64.urlsafe_b64encode(position.to_bytes(6)).decode()
        return f"{url}?{urlencode({**query, 'cursor': cursor})}"

    low, high = 0, count_before(newest)
    if "created_after" in query:
        low = count_before(moment_of(query, "created_after"))
    if "created_before" in query:
        high = min(high, count_before(moment_of(query, "created_before")))
    stop = min(high, _position(query["cursor"])) if "cursor" in query else high
    start = max(low, stop - PAGE_SIZE)
    return {
        "next": link(start) if start > low else None,
        "previous": link(stop + PAGE_SIZE) if stop < high else None,
        "results": [view(prediction) for prediction in reversed(oldest_first[start:stop])],
    }


def _position(cursor: str) -> int:
    try:
        return int.from_bytes(base64.b64decode(cursor, b"-_", validate=True))
    except ValueError:
        raise invalid("cursor", "cursor: Not one that this API gave out") from None
