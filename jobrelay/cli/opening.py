"""Opens the ledger, the store and the adapters, for commands that work on jobs without a server."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.registry import open_adapters
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.migrate import check_migrated
from jobrelay.schemas.errors import JobrelayError
from jobrelay.settings import Settings
from jobrelay.storage.base import Store
from jobrelay.storage.open import open_store


@asynccontextmanager
async def open_ledger(
    settings: Settings, provider: str | None
) -> AsyncIterator[tuple[Ledger, Store, Mapping[str, Adapter]]]:
    """`provider` is the command's `--provider`, which must name an account."""
    adapters, store = open_adapters(settings), open_store(settings.storage)
    if provider not in (None, *adapters):
        raise JobrelayError(f"No provider is named {provider!r}. The settings have: {', '.join(adapters)}.")
    ledger = Ledger(settings, {name: adapter.policy for name, adapter in adapters.items()})
    await check_migrated(ledger.database)
    await ledger.database.open()
    async with AsyncExitStack() as cleanup:
        for close in (store.close, ledger.database.close, *(it.close for it in adapters.values())):
            cleanup.push_async_callback(close)
        yield ledger, store, adapters
