"""A provider account: its key, and its clock. Nothing here creates a job."""

from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.types import NotNow
from jobrelay.net.http import CallFailed
from jobrelay.operations.doctor.findings import Finding, Findings, clock_finding


async def check_provider(adapter: Adapter) -> Findings:
    name, section = f"provider {adapter.name}", f"providers.{adapter.name}"
    try:
        if await adapter.check_key():
            yield Finding(name, "ok", "It took the key.")
        else:
            yield Finding(name, "skipped", "This provider has no free call that tests a key.")
    except NotNow as error:
        yield Finding(name, "failed", str(error), f"Check {section}.api_key, and the account's credit and limits.")
    except CallFailed as error:
        yield Finding(name, "failed", str(error), f"Check {section}.base_url, and that this machine can reach it.")
        return
    if finding := await _clock(adapter):
        yield finding


async def _clock(adapter: Adapter) -> Finding | None:
    """Compare our clock with the provider's. Any answer has a Date header, so this sends no key."""
    asked_at = datetime.now(UTC)
    try:
        reply = await adapter.api.call("HEAD", adapter.base_url, {}, bytes_max=None)
        theirs = parsedate_to_datetime(reply.headers.get("date", "")).astimezone(UTC)
    except (CallFailed, ValueError):
        return None
    # The header was stamped at some moment during the call, so only a time outside the call counts as skew.
    ours = min(max(theirs, asked_at), datetime.now(UTC))
    return clock_finding(f"the provider {adapter.name}", theirs - ours)
