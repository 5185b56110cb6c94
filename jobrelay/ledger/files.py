"""Assets, uploads, and the folders that wait to be swept."""

import msgspec

from jobrelay.ledger import actions
from jobrelay.ledger.database import Database
from jobrelay.ledger.fit import require_current
from jobrelay.lifecycle.rules.copying import SWEEP_AGAIN_SECONDS
from jobrelay.schemas.actions import Action
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import AssetRow

_decode = msgspec.json.Decoder(AssetRow).decode


async def assets(database: Database, asset_ids: list[str]) -> list[AssetRow]:
    return [_decode(text) for (text,) in await database.rows("assets", asset_ids=asset_ids)]


async def linked_asset(database: Database, asset_id: str) -> AssetRow | None:
    ((is_current, text),) = await database.rows("linked_asset", asset_id=asset_id)
    require_current(is_current)
    return _decode(text) if text else None


async def require_assets(database: Database, tenant: str, asset_ids: list[str]) -> list[AssetRow]:
    found = [asset for asset in await assets(database, asset_ids) if asset.tenant == tenant]
    if missing := set(asset_ids) - {asset.asset_id for asset in found}:
        raise Refusal(400, "asset_not_found", f"The input names {min(missing)}, and the tenant has no such file.")
    return found


async def revoke_links(database: Database, asset_id: str, action: Action | None) -> None:
    await actions.change(database, action, "revoke_links", asset_id=asset_id)


async def upload_by_key(database: Database, tenant: str, key: str) -> AssetRow | None:
    rows = await database.rows("upload_by_key", tenant=tenant, key=key)
    return _decode(rows[0][0]) if rows else None


async def set_garbage_due(database: Database, prefix: str, seconds: float) -> None:
    await database.rows("set_garbage_due", prefix=prefix, seconds=float(seconds))


async def renew_upload(database: Database, prefix: str, seconds: float) -> None:
    await database.rows("renew_upload", prefix=prefix, seconds=float(seconds))


async def add_upload(
    database: Database, asset: AssetRow, prefix: str, upload_key: str | None, token_id: str | None
) -> bool:
    """False if the key is taken, the token is spent or the lease has run out. Its folder then stays garbage."""
    async with database.transaction() as transaction:
        if not await transaction.rows("lock_unclaimed_garbage", prefix=prefix):
            return False
        if token_id and not await transaction.rows("spend_token", token_id=token_id):
            return False
        values = msgspec.structs.asdict(asset)
        return bool(await transaction.rows("add_upload", prefix=prefix, upload_key=upload_key, **values))


async def token_is_spent(database: Database, token_id: str) -> bool:
    return bool(await database.rows("token_is_spent", token_id=token_id))


async def erase_uploads(
    database: Database,
    limit: int,
    action: Action | None = None,
    *,
    asset_id: str | None = None,
    tenant: str | None = None,
    user: str | None = None,
) -> int:
    chosen = {"asset_id": asset_id, "tenant": tenant, "user": user}
    return len(await actions.change(database, action, "erase_uploads", limit=limit, **chosen))


async def claim_garbage(database: Database, limit: int) -> list[tuple[str, int]]:
    """Each folder, and how often it has been swept."""
    return await database.rows("claim_garbage", limit=limit)


async def garbage_swept(database: Database, prefix: str, sweeps_before: int) -> None:
    if sweeps_before < len(SWEEP_AGAIN_SECONDS):
        await database.rows("sweep_garbage_again", prefix=prefix, seconds=float(SWEEP_AGAIN_SECONDS[sweeps_before]))
    else:
        await database.rows("forget_garbage", prefix=prefix)
