"""What commands that reach the servers directly have in common."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from jobrelay.ledger.database import Database
from jobrelay.operations.setup import open_database
from jobrelay.settings import Settings
from jobrelay.settings.loading import load_settings
from jobrelay.telemetry.logs import start_logging

Result = TypeVar("Result")


def settings_for_command(config: Path | None) -> Settings:
    settings = load_settings(config)
    start_logging(settings)
    return settings


def with_database(config: Path | None, work: Callable[[Database], Awaitable[Result]]) -> Result:
    async def run() -> Result:
        async with open_database(settings_for_command(config)) as database:
            return await work(database)

    return asyncio.run(run())
