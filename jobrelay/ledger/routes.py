"""What routed jobs ask of the ledger: fallbacks, shadows and comparisons."""

from datetime import datetime

import msgspec

from jobrelay.ledger.database import Database
from jobrelay.schemas.comparisons import Comparison
from jobrelay.schemas.names import first_id_at


async def held_with_fallback(database: Database, provider: str, limit: int) -> list[tuple[str, str]]:
    """Unsent jobs that wait behind their account's refusal and have somewhere else to go, with that refusal."""
    return await database.rows("held_with_fallback", provider=provider, limit=limit)


async def spend_shadow_budget(database: Database, route: str, jobs_max: int) -> bool:
    async with database.transaction() as transaction:
        return bool(await transaction.rows("spend_shadow_budget", route=route, jobs_max=jobs_max))


async def shadow_ids(database: Database, job_id: str) -> list[str]:
    return [shadow_id for (shadow_id,) in await database.rows("shadows_of", job_ids=[job_id])]


async def compare(database: Database, route: str, tenant: str | None, since: datetime) -> Comparison:
    ((text,),) = await database.rows("compare_route", route=route, tenant=tenant, first_id=first_id_at("job", since))
    return msgspec.convert(msgspec.json.decode(text) | {"route": route, "since": since}, Comparison)
