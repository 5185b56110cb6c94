"""Each provider account's rate and concurrency limits, shared by all processes."""

from collections.abc import Collection
from datetime import datetime
from typing import Literal

from msgspec import Struct

from jobrelay.ledger import actions
from jobrelay.ledger.database import Database, Transaction
from jobrelay.runtime.loops import IDLE_SECONDS
from jobrelay.schemas.actions import Action
from jobrelay.schemas.states import BLOCKING

# The bucket holds this much time's worth of calls, so that any second stays within a tenth of the rate.
BURST_SECONDS = 0.1
PROBE_SECONDS = 2
FULL_RECHECK_SECONDS = 0.25
HOLD_SECONDS_MAX = 3600


# A call that tests whether a hold is still needed: one that the provider asked for, or the circuit breaker's.
Probe = Literal["refusal", "outage"]


class Rate(Struct, frozen=True):
    provider: str
    calls: Literal["create", "read"]
    per_second: float
    in_flight_max: int | None = None
    call_seconds: float = PROBE_SECONDS

    @property
    def burst(self) -> float:
        return max(1, self.per_second * BURST_SECONDS)


class Grant(Struct, frozen=True):
    count: int
    wait_seconds: float  # Until it is worth asking again.
    probe: Probe | None = None
    held_quotas: Collection[str] = ()


class Stop(Struct, frozen=True):
    """Why an account's creates are not going out."""

    status: Literal["halted", "paused", "held"]
    reason: str
    next_try_at: datetime | None


async def take_tokens(transaction: Transaction, rate: Rate, wanted: int, *, if_spare: bool = False) -> Grant:
    """`if_spare` leaves half of the bucket to calls that jobs depend on."""
    bucket = {"provider": rate.provider, "calls": rate.calls}
    found = await transaction.rows("lock_rate_limit", **bucket)
    if not found:
        transaction.run("add_rate_limits", providers=[rate.provider])
        return Grant(0, 0)
    ((tokens, elapsed, held_seconds, is_outage, paused, held_quotas, now),) = found
    if paused:
        return Grant(0, IDLE_SECONDS)
    is_probe = held_seconds is not None
    if is_probe and held_seconds > 0:
        return Grant(0, held_seconds)
    if rate.in_flight_max:
        ((in_flight,),) = await transaction.rows("count_in_flight", provider=rate.provider, limit=rate.in_flight_max)
        wanted = min(wanted, rate.in_flight_max - in_flight)
        if wanted == 0:
            return Grant(0, FULL_RECHECK_SECONDS)
    tokens = min(rate.burst, tokens + max(elapsed, 0) * rate.per_second)
    count = min(wanted, max(0, int(tokens - if_spare * (rate.burst - 1) / 2)), 1 if is_probe else wanted)
    if count:
        tokens -= count
        # During an outage each probe may become an uncertain create, so the next one waits for its answer.
        probe_seconds = float(rate.call_seconds if is_outage else PROBE_SECONDS)
        transaction.run("spend_tokens", tokens=tokens, counted_at=now, probe_seconds=probe_seconds, **bucket)
    probe: Probe = "outage" if is_outage else "refusal"
    return Grant(count, max(0, 1 - tokens) / rate.per_second, probe if is_probe else None, held_quotas)


async def hold(database: Database, rate: Rate, reason: str, seconds: float | None, quota: str | None = None) -> None:
    """Stop these calls, or only the creates under one quota, for as long as the provider asked."""
    seconds = None if seconds is None else float(min(max(seconds, 0), HOLD_SECONDS_MAX))
    values = {"provider": rate.provider, "calls": rate.calls, "quota": quota, "reason": reason, "seconds": seconds}
    await database.rows("hold_quota" if quota else "hold_account", least_seconds=1.0, is_outage=False, **values)


async def open_circuit(database: Database, provider: str, reason: str, least_seconds: float) -> None:
    values = {"provider": provider, "calls": "create", "reason": reason, "seconds": None}
    await database.rows("hold_account", least_seconds=least_seconds, is_outage=True, **values)


async def is_in_outage(database: Database, provider: str) -> bool:
    return bool(await database.rows("in_outage", provider=provider))


async def held_quotas(database: Database) -> dict[tuple[str, str], Stop]:
    """By account and quota."""
    rows = await database.rows("held_quotas")
    return {(provider, quota): Stop("held", reason, held_until) for provider, quota, reason, held_until in rows}


async def release(database: Database, rate: Rate) -> None:
    await database.rows("release_account", provider=rate.provider, calls=rate.calls)


async def set_paused(database: Database, provider: str, by: str | None, action: Action) -> None:
    await database.rows("add_rate_limits", providers=[provider])
    await actions.change(database, action, "pause_account", provider=provider, by=by)


async def stopped_accounts(database: Database, providers: Collection[str]) -> dict[str, Stop]:
    stops = {}
    for name, halted, paused_by, held, held_until in await database.rows("stopped_accounts", providers=list(providers)):
        if halted:
            stops[name] = Stop("halted", f"halted: {halted}", None)
        elif paused_by:
            stops[name] = Stop("paused", f"paused by {paused_by}", None)
        elif held:
            stops[name] = Stop("held", held, held_until)
    return stops


async def open_work(database: Database) -> dict[str, tuple[int, int, int]]:
    """Each account's jobs that are unsent, in flight, and waiting for a review's decision."""
    return {row[0]: row[1:] for row in await database.rows("count_open_work", blocking=list(BLOCKING))}
