"""The snapshot behind the metrics and the console."""

import pytest

from jobrelay.client import ApiError
from jobrelay.service.stats import Stats
from tests.support.relay import without
from tests.support.waiting import eventually


async def snapshot_when(stats, condition):
    async def satisfying():
        now = await stats.snapshot()
        return now if not now.unavailable and condition(now) else None

    return await eventually(satisfying)


async def test_work_that_waits_shows_until_its_role_runs_and_a_tenant_sees_only_its_own(idle_relay):
    relay = idle_relay
    node = await relay.start(without("processor", "publisher", "finalizer"))
    stats, alice = Stats(node.process.ledger), relay.client_with(await relay.new_key("alice"))
    first = await relay.submit()
    second = await relay.submit({"hold": True}, client=alice, key="k")
    with pytest.raises(ApiError):
        await relay.submit(client=alice, key="k")

    waiting = await snapshot_when(stats, lambda it: it.consumer_lag.records >= 2)
    (account,) = waiting.ledger.providers
    assert sum(account.open_jobs.values()) == 2 and account.oldest_open.job_id == first.job_id
    assert 0 < waiting.consumer_lag.seconds < 170 and 0 < waiting.ledger.backlogs.outbox_age_seconds < 170
    assert waiting.ledger.open_reviews == 1 and waiting.ledger.oldest_review_seconds > 0

    await relay.start(["processor", "publisher"])
    await relay.http.post("/v1/providers/replicate/pause")
    copying = await snapshot_when(
        stats, lambda it: it.ledger.providers[0].nearest_expiry and not it.ledger.backlogs.outbox_age_seconds
    )
    (account,) = copying.ledger.providers
    assert account.nearest_expiry.job_id == first.job_id and 3400 < account.nearest_expiry.seconds <= 3600
    assert account.task_lag_seconds["copy"] > 0 and account.last_webhook_at > first.created_at
    assert account.status == "paused" and account.status_reason.startswith("paused by key_")
    await snapshot_when(stats, lambda it: it.consumer_lag.records == 0)

    hers, nobodys = await stats.snapshot("alice"), await stats.snapshot("bob")
    (account,) = hers.ledger.providers
    assert (sum(account.open_jobs.values()), account.oldest_open.job_id) == (1, second.job_id)
    assert account.task_lag_seconds["copy"] == 0
    assert account.nearest_expiry is account.status_reason is account.last_webhook_at is None
    assert hers.ledger.backlogs is hers.consumer_lag is None and hers.unavailable == ()
    assert (hers.ledger.open_reviews, nobodys.ledger.open_reviews) == (1, 0)
    assert nobodys.ledger.providers[0].oldest_open is None
