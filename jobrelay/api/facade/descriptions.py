"""Reads Replicate's descriptions of models, versions and deployments, which its SDKs ask for around a create."""

import asyncio
from functools import partial

from jobrelay.adapters.types import NoSuchJob
from jobrelay.api.facade.lookups import Facade
from jobrelay.net.http import CallFailed
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.text import JsonText

DESCRIBE_SECONDS = 10
VERSIONS_KEPT_MAX = 256


class Descriptions:
    def __init__(self, facade: Facade) -> None:
        self._facade = facade
        self._versions: dict[tuple[str, str], JsonText] = {}

    async def describe(self, tenant: str, name: str, path: str) -> JsonText | None:
        """Return Replicate's description, or None if it has none to give but the name may still run.

        An error in that case would make an SDK raise while its job is already running.
        """
        account = next(iter(self._facade.replicate_accounts(tenant)), None)
        if account is None:
            return None
        if known := self._versions.get((account.name, path)):
            return known
        try:
            async with asyncio.timeout(DESCRIBE_SECONDS):
                description = (await account.paced(partial(account.adapter.call, "GET", path))).decode()
        except NoSuchJob:
            if self._facade.route_of(name):
                return None
            raise Refusal(404, "not_found", f"Neither a route nor {account.name} has {name}.") from None
        except (CallFailed, TimeoutError):
            return None
        if "/versions/" in path:  # A version never changes, and `run()` reads it each time.
            if len(self._versions) >= VERSIONS_KEPT_MAX:
                self._versions.clear()
            self._versions[account.name, path] = description
        return description
