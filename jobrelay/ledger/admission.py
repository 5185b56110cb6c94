"""Refuses new jobs that a budget or a closed group has no room for, in the transaction that would record them.

Creates under one budget take its lock in turn, and each reads what the last one reserved. A job with no budget and no
group takes no lock here. A key that already has its job is never refused.
"""

from collections.abc import Iterator, Sequence
from decimal import Decimal

from msgspec.structs import replace

from jobrelay.ledger import budgets
from jobrelay.ledger.batch import as_json
from jobrelay.ledger.budgets import Limit, Use
from jobrelay.ledger.creation import Key, NewJob, key_of
from jobrelay.ledger.database import Transaction
from jobrelay.lifecycle.routing import targets_of
from jobrelay.lifecycle.rules.billing import reserve, sends_max
from jobrelay.schemas.bills import ZERO, money
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.groups import group_key
from jobrelay.schemas.records import JobRow, Target

Owner = tuple[str, str, str]  # A tenant, a user and an account, as `Limit` has them.


async def refusals(transaction: Transaction, jobs: list[NewJob], in_settings: Sequence[Limit]) -> dict[Key, Refusal]:
    """Return the refusal for each key that gets one. A routed job also loses the targets that have no room for it."""
    paying = [job.row for job in jobs if job.may_pay and (in_settings or job.row.user)]
    limits = await _lock_budgets(transaction, paying, in_settings) if paying else {}
    closed = await _closed_groups(transaction, [job.row for job in jobs if job.row.group])
    if not (limits or closed):
        return {}
    repeats = await transaction.rows("jobs_by_key", jobs=as_json([job.row for job in jobs]))
    admitted: set[Key] = {(tenant, kind, key) for tenant, kind, key, _ in repeats}
    room, refused = _Room(limits, await budgets.uses(transaction, list(limits.values()))), {}
    for job in jobs:
        row, key = job.row, key_of(job.row)
        if key in admitted or key in refused:
            continue
        try:
            if row.group and row.retry_of is None and group_key(row.tenant, row.group) in closed:
                raise Refusal(409, "group_closed", f"The group {row.group!r} is closed, and takes no new job.")
            if job.may_pay:
                room.admit(row, may_move=job.adopted is None)
            admitted.add(key)
        except Refusal as refusal:
            refused[key] = refusal
    return refused


def _payers(row: JobRow) -> Iterator[Owner]:
    """A shadow is the operator's experiment, so only its account pays for it."""
    if row.shadow_of is None:
        yield row.tenant, "", ""
        if row.user:
            yield row.tenant, row.user, ""


async def _lock_budgets(transaction: Transaction, rows: list[JobRow], known: Sequence[Limit]) -> dict[Owner, Limit]:
    owners = {owner for row in rows for owner in _payers(row)}
    owners |= {("", "", target.provider) for row in rows for target in targets_of(row)}
    limits = [it for it in known if (it.tenant, it.user, it.provider) in owners]
    if limits:
        transaction.run("lock_budgets", names=[f"{it.scope} {it.name}" for it in limits])
    if users := [owner for owner in owners if owner[1]]:
        found = await transaction.rows(
            "lock_user_budgets", tenants=[it[0] for it in users], users=[it[1] for it in users]
        )
        limits += (Limit(*row) for row in found)
    return {(it.tenant, it.user, it.provider): it for it in limits}


async def _closed_groups(transaction: Transaction, rows: list[JobRow]) -> set[str]:
    if not rows:
        return set()
    keys = list({group_key(row.tenant, row.group or "") for row in rows})
    transaction.run("share_groups", keys=keys)
    return {key for (key,) in await transaction.rows("closed_groups", keys=keys)}


class _Room:
    def __init__(self, limits: dict[Owner, Limit], uses: dict[Limit, Use]) -> None:
        self._limits = limits
        self._uses = uses
        self._left = {limit: limit.amount - use.used for limit, use in uses.items()}

    def admit(self, row: JobRow, *, may_move: bool) -> None:
        """Keep each target that still fits beside those before it, and reserve for the dearest of them."""
        kept: list[Target] = []
        limits: list[Limit] = []
        amount, first_refusal = ZERO, None
        for target in targets_of(row):
            try:
                limits, amount = self._needs(row, (*kept, target))
                kept.append(target)
            except Refusal as refusal:
                first_refusal = first_refusal or refusal
                if not (kept or may_move):
                    break
        if first_refusal and not kept:
            raise first_refusal
        if first_refusal:
            row.targets, row.provider, row.model, row.quota = tuple(kept), kept[0].provider, kept[0].model, None
        for limit in limits:
            self._left[limit] -= amount
            if limit.user and row.billing:
                row.billing = replace(row.billing, budget_left=self._left[limit])

    def _needs(self, row: JobRow, targets: tuple[Target, ...]) -> tuple[list[Limit], Decimal]:
        """The budgets that a job with these targets draws on, and what it takes from each."""
        owners = {*_payers(row), *(("", "", it.provider) for it in targets)}
        limits = [self._limits[owner] for owner in sorted(owners & self._limits.keys(), reverse=True)]
        if not limits:
            return [], ZERO
        for it in targets:
            quote = row.billing.quote(it.provider, it.model) if row.billing else None
            if quote is None or quote.reserve is None:
                lacks = "has no price" if quote is None else "has a price that sets no `reserve` for this input"
                detail = f"A budget applies, and {it.model} {lacks}. See providers.{it.provider}.prices."
                raise Refusal(402, "price_missing", detail)
        assert row.billing
        moved = replace(row, targets=targets, provider=targets[0].provider, model=targets[0].model)
        amount = reserve(moved, row.billing) * sends_max(row)
        if limit := next((it for it in limits if amount > self._left[it]), None):
            raise self._exceeded(limit, f"{money(amount)} {row.billing.currency}")
        return limits, amount

    def _exceeded(self, limit: Limit, needed: str) -> Refusal:
        # Tenants may share an account, so its figures are not theirs to see.
        left = "too little" if limit.provider else f"{money(max(self._left[limit], ZERO))} of {money(limit.amount)}"
        detail = f"This job needs {needed}, and the budget of the {limit.scope} {limit.name!r} has {left} left."
        resets_at = self._uses[limit].resets_at
        extra = {"resets_at": resets_at.isoformat()} if resets_at else {}
        return Refusal(402, "budget_exceeded", detail, scope=limit.scope, **extra)
