"""The facade's lists, its files' labels, and its record of the creates that came without a key."""

from collections import defaultdict
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec

from jobrelay.ledger.batch import as_json
from jobrelay.ledger.database import Database, Transaction
from jobrelay.ledger.reads import ids_around
from jobrelay.schemas.records import AssetRow
from jobrelay.schemas.text import JsonText

KeylessState = Literal["open", "left", "answered"]
# For how long a create without a key can be taken over. Only a request that says it is a retry takes an answered one.
TAKEOVER_SECONDS: dict[KeylessState, float] = {"open": 600.0, "left": 600.0, "answered": 120.0}


class KeylessCreate(msgspec.Struct, frozen=True, gc=False):
    """A row of `keyless_creates`, its process's last report, and whether its key has a job yet."""

    request_key: str
    tenant: str
    fingerprint: str
    request_id: str
    process_id: str
    retries: int
    state: KeylessState
    begun_at: datetime
    changed_at: datetime
    reported_at: datetime | None
    has_job: bool


class KeylessEnd(msgspec.Struct, frozen=True, gc=False):
    request_key: str
    request_id: str
    state: KeylessState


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
    user: str | None,
    span: tuple[datetime | None, datetime | None],
    cursor: str | None,
    limit: int,
    *,
    trainings: bool,
) -> list[str]:
    """Newest first, and never a shadow."""
    after, before = span
    first_id, end_id = ids_around(after, before)
    rows = await database.rows(
        "list_predictions",
        tenant=tenant,
        user=user,
        trainings=trainings,
        cursor=cursor,
        limit=limit,
        after=after,
        before=before,
        first_id=first_id,
        end_id=end_id,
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


async def lock_keyless(transaction: Transaction, requests: list[tuple[str, bool]]) -> dict[str, list[KeylessCreate]]:
    """Each fingerprint's earlier creates, oldest first. A request is a fingerprint, and whether it is a retry."""
    found: dict[str, list[KeylessCreate]] = defaultdict(list)
    wanted = {
        (fingerprint, state): {"fingerprint": fingerprint, "state": state, "seconds": seconds}
        for fingerprint, is_retry in requests
        for state, seconds in TAKEOVER_SECONDS.items()
        if is_retry or state != "answered"
    }
    if wanted:
        transaction.run("lock_fingerprints", fingerprints=[fingerprint for fingerprint, _ in requests])
        for row in await transaction.rows("earlier_keyless_creates", wanted=as_json(list(wanted.values()))):
            create = KeylessCreate(*row)
            found[create.fingerprint].append(create)
    await transaction.start()
    return found


def report_keyless(
    transaction: Transaction, process_id: str, ends: list[KeylessEnd], opened: list[KeylessCreate]
) -> None:
    transaction.run("close_keyless_creates", process_id=process_id, closed=as_json(ends))
    if opened:
        transaction.run("open_keyless_creates", opened=as_json(opened))
    if not ends:
        # A key matters only once it has a job, and the job's commit makes all earlier ones durable.
        transaction.run("commit_without_waiting")


def forget_keyless(transaction: Transaction) -> None:
    transaction.run("forget_keyless_creates", seconds=max(TAKEOVER_SECONDS.values()))
