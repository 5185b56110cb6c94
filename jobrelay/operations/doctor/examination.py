"""Runs every check at once."""

import asyncio
from collections.abc import Callable

from jobrelay.adapters.registry import open_adapters
from jobrelay.operations.doctor.database import check_database
from jobrelay.operations.doctor.findings import Finding, Findings
from jobrelay.operations.doctor.kafka import check_kafka
from jobrelay.operations.doctor.provider import check_provider
from jobrelay.operations.doctor.public_url import check_public_url
from jobrelay.operations.doctor.store import check_store
from jobrelay.schemas.errors import JobrelayError
from jobrelay.settings import Settings

CHECK_SECONDS_MAX = 60
_SETTINGS_FIX = "Correct it in the settings file, or in the JOBRELAY_ variables."


def examine_from(load: Callable[[], Settings]) -> list[Finding]:
    try:
        return asyncio.run(examine(load()))
    except JobrelayError as error:
        return [Finding("settings", "failed", str(error), _SETTINGS_FIX)]


async def examine(settings: Settings) -> list[Finding]:
    adapters = open_adapters(settings)
    checks = {
        "database": check_database(settings),
        "kafka": check_kafka(settings),
        "storage": check_store(settings),
        **{f"provider {name}": check_provider(adapter) for name, adapter in adapters.items()},
        "public_url": check_public_url(settings),
    }
    try:
        found = await asyncio.gather(*(_collect(name, check) for name, check in checks.items()))
    finally:
        for adapter in adapters.values():
            await adapter.close()
    valid = Finding("settings", "ok", "They are valid.")
    unused = Finding("settings", "warning", "They name no provider.", "Add a [providers.NAME] section.")
    return [valid if adapters else unused, *(finding for findings in found for finding in findings)]


async def _collect(name: str, check: Findings) -> list[Finding]:
    """Collect one check's findings. If its server fails halfway, the findings so far are kept."""
    findings = []
    try:
        async with asyncio.timeout(CHECK_SECONDS_MAX):
            async for finding in check:
                findings.append(finding)
    except (JobrelayError, TimeoutError) as error:
        problem = str(error) or f"No answer in {CHECK_SECONDS_MAX} seconds."
        findings.append(Finding(name, "failed", problem, "Check its settings and the server's own log."))
    return findings
