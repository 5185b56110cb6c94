"""What retention takes from a job, stage by stage, and what must still hold for one that has been reduced."""

import asyncio

import orjson
import pytest

from jobrelay.client import calls
from jobrelay.ledger import reads
from jobrelay.ledger.reduction import reduce_jobs
from jobrelay.operations.setup import open_database
from tests.support.clock import LedgerClock
from tests.support.relay import MODEL
from tests.support.waiting import eventually
from tests.system.test_costs import PRICES, refusal, usage
from tests.system.test_erasure import SECRET, failed, failed_again, ledger_text, store_is_empty

BY_TENANT = """
    [retention]
    files_days = 7
    history_days = 30
    [tenants.brief.retention]
    jobs_days = 2
    uploads_days = 2
    [tenants.archive.retention]
    files_days = 5000
    jobs_days = 5000
"""


async def job_ids(relay):
    return {job_id for (job_id,) in await relay.sql("SELECT job_id FROM jobs")}


async def test_files_contents_and_history_go_each_in_its_tenants_time(idle_relay):
    relay, clock = idle_relay, await LedgerClock.install(idle_relay)
    relay.use_file(BY_TENANT)
    await relay.start()
    clients = {tenant: relay.client_with(await relay.new_key(tenant)) for tenant in ("default", "brief", "archive")}
    script = {"output": {"text": "kept", "images": ["data:text/plain,one"]}}
    usual, brief, archived = [await relay.run(script, client=it, metadata={"a": 1}) for it in clients.values()]
    (relay.folder / "upload").write_text("an upload")
    upload, _ = [await clients[tenant].upload(relay.folder / "upload") for tenant in ("default", "brief")]

    async def only_the_kept_files():
        return await relay.objects() == sorted([upload.key, archived.output_assets[0].key])

    await clock.advance(days=8)
    await eventually(only_the_kept_files)
    now = await relay.client.get(usual.job_id)
    assert (now.output, now.output_assets, now.metadata) == ({"text": "kept", "images": [None]}, [], {"a": 1})
    assert [(it.path, it.code) for it in now.files_lost] == [("$.images[0]", "output_expired")]
    assert await relay.when(brief, lambda it: it.erased_at) and not now.erased_at
    step = await relay.client.submit(
        "replicate", MODEL, {"in": {"$after": "$.output.images"}}, key="s", after=now.job_id
    )
    assert (await relay.ended(step)).error.code == "earlier_job_failed"

    await clock.advance(days=31)
    await clock.advance_until(lambda: relay.sql("SELECT 1 WHERE (SELECT count(*) FROM jobs) = 1"))
    assert await relay.client.get(archived.job_id) == archived and await only_the_kept_files()
    assert len(relay.sim.bills) == 3


async def test_a_reduced_job_is_never_paid_for_revived_or_miscounted(idle_relay):
    relay, clock = idle_relay, await LedgerClock.install(idle_relay)
    relay.use_file(PRICES)
    relay.configure({"retention.history_days": 30, "providers.replicate.adopt_into": "default"})
    await relay.start()

    def submit(name=SECRET, **fields):
        return relay.client.submit("replicate", MODEL, {"prompt": name}, **fields)

    def adopt(provider_job_id):
        return relay.client.send(calls.create({"provider": "replicate", "provider_job_id": provider_job_id}, None))

    keyed, sourced = await submit(key=SECRET, group="g"), await submit(source={"id": SECRET, "version": 5}, group="g")
    adopted = await adopt(await relay.foreign_prediction())
    retried = await failed_again(relay, await failed(relay))
    keyed, sourced, adopted = await relay.all_ended([keyed, sourced, adopted])
    await relay.client.send(calls.close_group("g"))
    group = await relay.client.send(calls.group("g", 60))
    assert (group.jobs, group.cost.amount) == (2, "0.5")

    await clock.advance(days=31)
    await clock.advance_until(lambda: relay.sql("SELECT 1 WHERE NOT EXISTS (SELECT FROM jobs)"))
    totals, bills = await usage(relay), len(relay.sim.bills)
    assert SECRET not in await ledger_text(relay) and totals[0].jobs == 5
    assert (await refusal(relay.client.get(retried.job_id))).status == 404
    assert (await relay.http.get("/v1/export")).json()["items"] == []
    assert await relay.client.send(calls.group("g")) == group
    assert (await refusal(submit(key="another", group="g"))).code == "group_closed"
    async with open_database(relay.settings) as database:
        owned = [
            await reads.resource_of_another_tenant(database, it, [keyed.provider_job_id]) for it in ("default", "bob")
        ]
    assert owned == [None, keyed.provider_job_id]

    # Late webhooks, with and without the job's name in their URL. The one that is large goes through the store.
    for job in (keyed, adopted):
        late = {"id": job.provider_job_id, "status": "succeeded", "output": SECRET, "logs": "x" * 400_000}
        for path in ("/webhooks/replicate", relay.sim.predictions[keyed.provider_job_id].webhook):
            assert (await relay.post_webhook(late, path)).is_success
        await relay.post_webhook({"id": job.provider_job_id, "status": 7, "input": SECRET}, path)
    await clock.advance_until(lambda: store_is_empty(relay))

    await relay.stop_all()
    await relay.sql("UPDATE publisher SET log_offsets = NULL")
    assert orjson.loads((await relay.command("recover", "--force", "--json")).stdout)["jobs_imported"] == 0
    await relay.start()
    for again in (
        submit(key=SECRET, group="g"),
        submit("another request", key=SECRET),
        submit(source={"id": SECRET, "version": 5}),
        adopt(keyed.provider_job_id),
        adopt(adopted.provider_job_id),
    ):
        assert (await refusal(again)).code == "job_erased"
    replay, audit = await asyncio.gather(relay.command("replay", "--apply"), relay.command("audit", "--json"))
    assert "Differences: none." in replay.stderr and orjson.loads(audit.stdout)["summary"]["breaches"] == 0
    assert await job_ids(relay) == set() and await usage(relay) == totals
    assert SECRET not in await ledger_text(relay)

    outdated = await submit(source={"id": SECRET, "version": 4})
    assert (await relay.review("superseded_unsent")).job_id == outdated.job_id
    after_group = await relay.ended(await submit(key="after", after={"group": "g"}))
    assert (after_group.error.code, len(relay.sim.bills)) == ("earlier_job_failed", bills)
    bob = relay.client_with(await relay.new_key("bob"))
    fresh = await relay.all_ended(
        [await submit(source={"id": SECRET, "version": 6}), await relay.submit(key=SECRET, client=bob)]
    )
    assert [(job.state, job.superseded) for job in fresh] == [("completed", False)] * 2


@pytest.fixture
async def erased_job(relay):
    """With no work left, and only the API running."""
    job = await failed(relay)
    await relay.client.send(calls.erase_job(job.job_id))
    await relay.stop_all()
    await relay.sql("DELETE FROM tasks; DELETE FROM outbox")
    await relay.start(["api"])
    return job


async def test_a_repeat_that_waits_for_its_keys_reduction_makes_no_job(relay, erased_job):
    async def waiting(count):
        query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        return await relay.sql(query) == [(count,)]

    async with open_database(relay.settings) as database:
        # The reduction stops here after it has deleted the job's row, and before it commits.
        async with relay.holding_locks("SELECT FROM timeline FOR UPDATE"):
            reducing = asyncio.create_task(reduce_jobs(database, [erased_job.job_id]))
            await eventually(lambda: waiting(1))
            repeat = asyncio.create_task(refusal(relay.submit(key="k")))
            await eventually(lambda: waiting(2))
        await reducing
    assert (await repeat).code == "job_erased" and await job_ids(relay) == set()
