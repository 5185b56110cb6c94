"""What commands that reach the servers directly have in common."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from jobrelay.ledger.database import Database
from jobrelay.ledger.migrate import check_migrated, migrate
from jobrelay.runtime.config import load_settings
from jobrelay.runtime.logs import start_logging
from jobrelay.schemas.settings import Settings

Result = TypeVar("Result")


def settings_for_command(config: Path | None) -> Settings:
    settings = load_settings(config)
    start_logging(settings)
    return settings


@asynccontextmanager
async def open_database(settings: Settings) -> AsyncIterator[Database]:
    database = Database(settings)
    await check_migrated(database)
    await database.open()
    try:
        yield database
    finally:
        await database.close()


def with_database(config: Path | None, work: Callable[[Database], Awaitable[Result]]) -> Result:
    async def run() -> Result:
        async with open_database(settings_for_command(config)) as database:
            return await work(database)

    return asyncio.run(run())


async def prepare_servers(settings: Settings) -> list[str]:
    """Make tables, topics and bucket, and say what was new."""
    from jobrelay.kafka.topics import create_topics
    from jobrelay.storage.open import open_store

    store = open_store(settings.storage)
    try:
        migrations = await migrate(Database(settings))
        topics = await asyncio.to_thread(create_topics, settings)
        await store.prepare()
    finally:
        await store.close()
    return [f"Applied {name}." for name in migrations] + [f"Created the topic {name}." for name in topics]
