"""`{"$asset": "ast_..."}` in a job's input: one of our files, which the provider gets as a link."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import ASSET_ID_PATTERN
from jobrelay.schemas.text import JsonText, parse_exactly

MARK = "$asset"
_ASSET_ID = re.compile(ASSET_ID_PATTERN)


def referenced_assets(job_input: JsonText) -> list[str]:
    asset_ids: list[str] = []
    if "asset" in job_input:  # Not the whole mark, whose `$` may be escaped.
        _replaced(parse_exactly(job_input), asset_ids.append)
    return asset_ids


def with_links(job_input: JsonText, links: Mapping[str, str]) -> JsonText:
    return msgspec.json.encode(_replaced(parse_exactly(job_input), links.__getitem__)).decode()


def _replaced(value: Any, link_to: Callable[[str], object]) -> Any:
    if isinstance(value, list):
        return [_replaced(item, link_to) for item in value]
    if not isinstance(value, dict):
        return value
    if MARK not in value:
        return {name: _replaced(item, link_to) for name, item in value.items()}
    if len(value) > 1 or not isinstance(value[MARK], str) or not _ASSET_ID.fullmatch(value[MARK]):
        raise Refusal(400, "invalid_request", 'A file in `input` is {"$asset": "ast_..."}, with no other field.')
    return link_to(value[MARK])
