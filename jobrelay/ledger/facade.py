"""The facade's questions. Each is one query, however many jobs or files it is about."""

from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec

from jobrelay.ledger.database import Database
from jobrelay.schemas.names import first_id_at
from jobrelay.schemas.records import AssetRow
from jobrelay.schemas.text import JsonText

# A job's id has the time of the process that made it, and `created_at` that of the database.
CLOCK_GAP_MAX = timedelta(hours=1)


class Beginning(NamedTuple):
    input: JsonText | None = None
    started_at: datetime | None = None


class LabelledFile(NamedTuple):
    asset: AssetRow
    created_at: datetime
    name: str | None
    metadata: JsonText


async def prediction_ids(
    database: Database,
    tenant: str,
    span: tuple[datetime | None, datetime | None],
    cursor: str | None,
    limit: int,
    *,
    trainings: bool,
) -> list[str]:
    """Newest first, and never a shadow."""
    after, before = span
    rows = await database.rows(
        "list_predictions",
        tenant=tenant,
        trainings=trainings,
        cursor=cursor,
        limit=limit,
        after=after,
        before=before,
        first_id=after and first_id_at("job", after - CLOCK_GAP_MAX),
        end_id=before and first_id_at("job", before + CLOCK_GAP_MAX),
    )
    return [job_id for (job_id,) in rows]


async def beginnings(database: Database, job_ids: list[str], input_bytes_max: int | None) -> dict[str, Beginning]:
    rows = await database.rows("inputs_and_starts", job_ids=job_ids, bytes_max=input_bytes_max)
    return {job_id: Beginning(*rest) for job_id, *rest in rows}


async def label_file(database: Database, asset_id: str, name: str, metadata: JsonText) -> None:
    await database.rows("label_file", asset_id=asset_id, name=name, metadata=metadata)


async def labelled_files(
    database: Database, tenant: str, *, asset_id: str | None = None, cursor: str | None = None, limit: int = 1
) -> list[LabelledFile]:
    rows = await database.rows("labelled_files", tenant=tenant, asset_id=asset_id, cursor=cursor, limit=limit)
    return [LabelledFile(msgspec.json.decode(asset, type=AssetRow), *rest) for asset, *rest in rows]
