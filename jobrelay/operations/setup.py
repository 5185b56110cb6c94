"""Opening the ledger for a command, and making the tables, topics and bucket."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from jobrelay.ledger import fit
from jobrelay.ledger.database import Database
from jobrelay.ledger.migrate import check_migrated, migrate
from jobrelay.settings import Settings


@asynccontextmanager
async def open_database(settings: Settings) -> AsyncIterator[Database]:
    database = Database(settings)
    await check_migrated(database)
    await database.open()
    try:
        yield database
    finally:
        await database.close()


async def prepare_servers(settings: Settings) -> list[str]:
    """Make tables, topics and bucket, and say what was new."""
    from jobrelay.kafka.identity import describe_topics
    from jobrelay.kafka.topics import create_topics
    from jobrelay.storage.open import open_store
    from jobrelay.streams.fit import check_ledger

    store = open_store(settings.storage)
    try:
        migrations = await migrate(Database(settings))
        topics = await asyncio.to_thread(create_topics, settings)
        await store.prepare()
        async with open_database(settings) as database:
            # From then on the publisher does this, but a new ledger should not have to wait for one.
            if (await fit.standing(database)).is_new:
                await check_ledger(database, settings, await asyncio.to_thread(describe_topics, settings))
    finally:
        await store.close()
    return [f"Applied {name}." for name in migrations] + [f"Created the topic {name}." for name in topics]
