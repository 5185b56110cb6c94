"""Fills in the placeholders of a job's input.

`{"$asset": id}` stands for one of our files, and `{"$after": path}` for a part of the earlier job.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import UNSET

from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import ASSET_ID_PATTERN
from jobrelay.schemas.paths import checked_path, select
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.render import render_job
from jobrelay.schemas.requests import EARLIER_JOBS_MAX
from jobrelay.schemas.text import JsonText, parse_exactly
from jobrelay.schemas.views import Job

ASSET, AFTER = "$asset", "$after"
_ASSET_ID = re.compile(ASSET_ID_PATTERN)
# Filters are left out: their regular expressions would let a caller stall a process.
_PLAIN_PATH = re.compile(r"\$(\.(\w+|\*)|\[(-?\d+|\*|'[^'\\]*')\])*")
_ONE_OF_SEVERAL = re.compile(r"\$\[(-?\d+)\](.*)")


def referenced_assets(job_input: JsonText) -> list[str]:
    asset_ids: list[str] = []
    if "asset" in job_input:  # This quick test leaves out the `$`, which JSON may escape.
        _replaced(parse_exactly(job_input), ASSET, lambda mark: asset_ids.append(_asset_id(mark)))
    return asset_ids


def with_links(job_input: JsonText, links: Mapping[str, str]) -> JsonText:
    return _rewritten(job_input, ASSET, lambda mark: links[_asset_id(mark)])


def has_after_marks(job_input: JsonText) -> bool:
    """A quick test, which may also be true of an input that has none."""
    return 'after"' in job_input


def check_after_marks(job_input: JsonText, *, has_after: bool) -> None:
    def check(mark: dict[str, Any]) -> None:
        _path(mark)
        if not has_after:
            raise Refusal(400, "invalid_request", '`input` holds {"$after": ...}, and `after` names no job.')

    if has_after_marks(job_input):
        _replaced(parse_exactly(job_input), AFTER, check)


def with_earlier_results(job_input: JsonText, earlier: Sequence[JobRecord], *, as_list: bool) -> JsonText:
    views = [render_job(job, "") for job in earlier]
    documents = parse_exactly(msgspec.json.encode(views))
    files = {it.url: it.asset_id for view in views for it in view.output_assets}
    for view, document in zip(views, documents, strict=True):
        if view.output_url:
            del document["output"]  # It is stored as a file, so the null in the view must not be sent in its place.

    def with_files(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: with_files(item) for name, item in value.items()}
        if isinstance(value, list):
            return [with_files(item) for item in value]
        return {ASSET: files[value]} if isinstance(value, str) and value in files else value

    def part_of(view: Job, document: Any, path: str) -> Any:
        value = select(path, document)
        if value is UNSET:
            why = ", as its output is too big to keep in the job" if view.output_url else ""
            raise Refusal(400, "earlier_job_failed", f"{view.job_id} has nothing at {path}{why}. Nothing was sent.")
        if view.files_lost and (value is None or (isinstance(value, list) and None in value)):
            raise Refusal(400, "earlier_job_failed", f"{view.job_id} lost the file at {path}. Nothing was sent.")
        return with_files(value)

    def value_of(mark: dict[str, Any]) -> Any:
        path = _path(mark)
        if not views:
            raise Refusal(400, "earlier_job_failed", f"`{AFTER}` reads at most {EARLIER_JOBS_MAX} earlier jobs.")
        if not as_list:
            return part_of(views[0], documents[0], path)
        # Each job is asked by itself, so that one which lacks the part is not silently left out.
        if chosen := _ONE_OF_SEVERAL.fullmatch(path):
            if not -len(views) <= (place := int(chosen[1])) < len(views):
                raise Refusal(400, "earlier_job_failed", f"There is no earlier job at {path}. Nothing was sent.")
            return part_of(views[place], documents[place], f"${chosen[2]}")
        return [part_of(*pair, path.replace("$[*]", "$", 1)) for pair in zip(views, documents, strict=True)]

    return _rewritten(job_input, AFTER, value_of)


def _asset_id(mark: dict[str, Any]) -> str:
    asset_id = mark[ASSET]
    if len(mark) > 1 or not isinstance(asset_id, str) or not _ASSET_ID.fullmatch(asset_id):
        raise Refusal(400, "invalid_request", 'A file in `input` is {"$asset": "ast_..."}, with no other field.')
    return asset_id


def _path(mark: dict[str, Any]) -> str:
    try:
        if len(mark) == 1 and isinstance(mark[AFTER], str) and _PLAIN_PATH.fullmatch(mark[AFTER]):
            return checked_path(mark[AFTER])
    except ValueError:
        pass
    detail = (
        'A part of the earlier job is {"$after": "$.output[0]"}: a path of names, indexes and *, and no other field.'
    )
    raise Refusal(400, "invalid_request", detail)


def _rewritten(job_input: JsonText, name: str, value_of: Callable[[dict[str, Any]], object]) -> JsonText:
    fields = parse_exactly(job_input)
    rewritten = _replaced(fields, name, value_of)
    if not isinstance(rewritten, dict):
        raise Refusal(400, "invalid_request", f"With its {name} filled in, `input` is not a JSON object.")
    return msgspec.json.encode(rewritten).decode()


def _replaced(value: Any, name: str, value_of: Callable[[dict[str, Any]], object]) -> Any:
    if isinstance(value, list):
        return [_replaced(item, name, value_of) for item in value]
    if not isinstance(value, dict):
        return value
    return value_of(value) if name in value else {key: _replaced(item, name, value_of) for key, item in value.items()}
