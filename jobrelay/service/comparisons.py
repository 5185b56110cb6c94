"""Canary arms and shadow pairs, side by side."""

from datetime import UTC, datetime, timedelta

from jobrelay.ledger import reads, routes
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.reads import JobFilter
from jobrelay.schemas.comparisons import Comparison
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.views import ApiKey
from jobrelay.service.access import visible_tenant

DEFAULT_SPAN = timedelta(days=1)


class Comparisons:
    def __init__(self, ledger: Ledger) -> None:
        self._database = ledger.database
        self._settings = ledger.settings

    def route_names(self, caller: ApiKey) -> list[str]:
        tenant, accounts = visible_tenant(caller, None), self._settings.providers
        return [
            name
            for name, route in self._settings.routes.items()
            if tenant is None or any(accounts[target.provider].serves(tenant) for target in route.targets)
        ]

    async def compare(
        self, caller: ApiKey, route: str | None = None, since: datetime | None = None, tenant: str | None = None
    ) -> list[Comparison]:
        """Compare the targets of one route, or of all, over the jobs created since `since`."""
        names = self.route_names(caller)
        if route is not None and route not in names:
            raise Refusal(404, "route_unknown", f"No route is named {route[:80]!r}.")
        since, tenant = since or datetime.now(UTC) - DEFAULT_SPAN, visible_tenant(caller, tenant)
        return [await routes.compare(self._database, name, tenant, since) for name in names if route in (None, name)]

    async def recent_pairs(self, caller: ApiKey, route: str, limit: int) -> list[tuple[JobRecord, JobRecord]]:
        """Return pairs of a job and its shadow, newest first."""
        wanted = JobFilter(tenant=visible_tenant(caller, None), route=route, shadows=True)
        shadow_ids = await reads.list_job_ids(self._database, wanted, None, limit)
        shadows = await reads.load_jobs(self._database, shadow_ids)
        originals = await reads.load_jobs(self._database, [it.row.shadow_of or "" for it in shadows.values()])
        pairs = ((originals.get(shadows[it].row.shadow_of or ""), shadows[it]) for it in shadow_ids if it in shadows)
        return [(original, shadow) for original, shadow in pairs if original]
