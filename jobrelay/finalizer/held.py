"""Finds a correction's files among those of the job that it corrects, since the provider may have removed them.

The ledger keeps none of the provider's links. But the original's output is the provider's, as it was misread, with an
asset in each link's place. So the two outputs together tell which link became which asset.
"""

from contextlib import suppress
from typing import Any

import msgspec

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.outputs import Path, values_in
from jobrelay.lifecycle.routing import mapped_output
from jobrelay.schemas.paths import json_path
from jobrelay.schemas.records import AssetRow, JobRecord, JobRow
from jobrelay.schemas.text import JsonText, parse_leniently
from jobrelay.storage.base import ObjectMissing, Store, read_whole


async def held_files(
    store: Store, adapter: Adapter, original: JobRecord, correction: JobRow, output: Any, depth_max: int
) -> dict[Path, AssetRow]:
    """Return the original's asset for each place in the correction's `output` that holds the same link."""
    logged = next((review.logged_output for review in original.reviews if review.logged_output), None)
    if logged is None and correction.provider_status != original.row.provider_status:
        return {}  # The original's files came with another status, so they may be previews.
    misread = output if logged is None else parse_leniently(logged, depth_max)
    stored = parse_leniently(await _stored_output(store, original), depth_max)
    mapped = mapped_output(original.row.targets, misread)
    if mapped is misread or mapped is msgspec.UNSET:
        by_link = _by_place(original, misread, stored)
    else:
        by_link = _by_order(original, misread, adapter) | _by_place(original, mapped, stored)
    return {path: by_link[text] for path, text in _strings(output).items() if text in by_link}


async def _stored_output(store: Store, job: JobRecord) -> JsonText:
    if document := next((asset for asset in job.assets if asset.position is None), None):
        with suppress(ObjectMissing):
            return (await read_whole(store, document.key)).decode()
    return job.row.output or "null"


def _strings(output: Any) -> dict[Path, str]:
    return {path: value for path, value in values_in(output) if isinstance(value, str)}


def _by_place(original: JobRecord, misread: Any, stored: Any) -> dict[str, AssetRow]:
    assets, links = {asset.asset_id: asset for asset in original.assets}, _strings(misread)
    return {
        links[path]: asset
        for path, text in _strings(stored).items()
        if (asset := assets.get(text.rpartition("/")[2])) and path in links
    }


def _by_order(original: JobRecord, misread: Any, adapter: Adapter) -> dict[str, AssetRow]:
    """A route's mapping may leave files out of the output. They are still among the assets, in the provider's order."""
    row, links = original.row, _strings(misread)
    lost, left = {file.path for file in row.files_lost or ()}, row.links_left or ()
    files = (file for file in adapter.files(row.model, misread) if file.kind != "left" and file.text not in left)
    kept = [links.get(file.path, file.text) for file in files if json_path(file.path) not in lost]
    assets = [asset for asset in original.assets if asset.position is not None]
    return dict(zip(kept, assets, strict=True)) if len(kept) == len(assets) else {}
