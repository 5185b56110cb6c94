"""Costs, budgets and reports. The simulator's own records say what was billed."""

import asyncio
import csv
import io
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import orjson
import pytest

from jobrelay.client import ApiError, calls
from jobrelay.sim.replicate import ReplicateSim
from tests.support.relay import MODEL, without
from tests.support.waiting import eventually
from tests.system.test_recover import dump, restore

TIMED, UNPRICED = "acme/timed", "acme/unpriced"
PRICES = f"""
    [providers.replicate.prices]
    "{MODEL}" = {{ per_job = 0.25 }}
    "{TIMED}" = {{ per_second = 0.002, per_file = 0.01 }}
"""


async def priced(relay, more="", roles=None):
    relay.use_file(PRICES + more)
    await relay.start(*filter(None, [roles]))
    return relay


async def usage(relay, *by, **filters):
    return (await relay.client.send(calls.usage(by, since="2020-01-01", **filters))).items


async def refusal(work):
    with pytest.raises(ApiError) as caught:
        await work
    return caught.value


async def used(relay, user):
    return Decimal((await relay.client.send(calls.budget(user))).used)


async def test_each_end_costs_what_the_provider_bills_and_the_totals_survive_erasure(idle_relay):
    relay = await priced(idle_relay)

    async def timed(key, **script):
        job_input = {"sim": {"metrics": {"predict_time": 2.5}, **script}}
        return await relay.client.submit("replicate", TIMED, job_input, key=key, user="ann")

    running = await relay.when(await timed("canceled", hold=True), lambda it: it.state == "running")
    await relay.client.cancel(running.job_id)
    formula = '=HYPERLINK("x");@é'
    jobs = await relay.all_ended(
        [
            await timed("completed", files=3),
            await timed("failed", status="failed"),
            running,
            await relay.submit(user=formula),
            await relay.submit({"reject": "No."}),
            await relay.client.submit("replicate", UNPRICED, {}, key="unpriced"),
        ]
    )
    costs = ["0.035", "0", "0.005", "0.25", "0", None]
    assert [job.cost and job.cost.amount for job in jobs] == costs
    events = {event["subject"]: event["data"] for event in await relay.completions(6)}
    assert events[jobs[0].job_id]["cost"] == {"amount": "0.035", "currency": "USD", "basis": "price_list"}
    assert (events[jobs[0].job_id]["usage"]["predict_time"], events[jobs[0].job_id]["user"]) == (2.5, "ann")

    async def by_model():
        return {it.model: (it.jobs, it.failed, it.canceled, it.unpriced, it.cost) for it in await usage(relay, "model")}

    expected = {TIMED: (3, 1, 1, 0, "0.04"), MODEL: (2, 1, 0, 0, "0.25"), UNPRICED: (1, 0, 0, 1, None)}
    assert await by_model() == expected

    async def exported(count, cursor):
        found = []
        while len(found) < count:
            page = await relay.client.send(calls.export(cursor, limit=4))
            found, cursor = found + page.items, page.cursor
            await asyncio.sleep(0.05)
        return found, cursor

    found, cursor = await exported(6, None)
    assert sorted(it.job_id for it in found) == sorted(it.job_id for it in jobs)
    assert await by_model() == expected  # They have now been moved into the totals.
    assert (await relay.client.send(calls.erase("default", user="ann"))).jobs_erased == 3
    again, _ = await exported(3, cursor)
    assert {(it.user, bool(it.erased_at)) for it in again} == {("ann", True)} and await by_model() == expected

    await relay.command("audit")
    await relay.sql("UPDATE usage_totals SET cost = cost + 1 WHERE model = %s", UNPRICED)
    assert "are 1.29" in (await relay.command("audit", expect=1)).stdout
    await relay.sql("UPDATE usage_totals SET cost = cost - 1 WHERE model = %s", UNPRICED)

    today = datetime.now(UTC).date()
    for since, until in ((today - timedelta(70), today + timedelta(70)), (today - timedelta(1), today + timedelta(2))):
        report = await relay.client.send(calls.usage(["user"], since, until))
        assert {it.user: it.cost for it in report.items} == {None: "0", formula: "0.25", "ann": "0.04"}
    assert (await relay.client.send(calls.usage(until=today - timedelta(1)))).items == []
    assert sum(it.jobs for it in await usage(relay, "day", "tenant", "account", "route", user="ann")) == 3

    sheet = await relay.http.get("/v1/usage", params={"by": "user,model", "format": "csv", "since": "2020-01-01"})
    rows = list(csv.DictReader(io.StringIO(sheet.content.decode("utf-8-sig"))))
    assert [row["user"] for row in rows if row["cost"] == "0.25"] == ["'=HYPERLINK(\"x\");'@é"]
    printed = await relay.command("usage", "--by", "account", "--since", "2020-01-01")
    assert printed.stdout.splitlines()[1].split()[:7] == ["replicate", "6", "2", "1", "0", "1", "0.29"]
    assert len((await relay.command("export", "--cursor-file", "cursor")).stdout.splitlines()) >= 6
    assert (await relay.command("export", "--cursor-file", "cursor")).stdout == ""


async def test_concurrent_creates_in_two_processes_stop_exactly_at_the_budget(idle_relay):
    relay = await priced(idle_relay)
    other = relay.client_with(relay.api_key, (await relay.spawn(["api"])).url)
    await relay.client.send(calls.set_budget("ann", 5))

    def submit(number):
        client = other if number % 2 else relay.client
        return client.submit("replicate", MODEL, {"sim": {"hold": True}}, key=f"{number}", user="ann")

    answers = await asyncio.gather(*map(submit, range(200)), return_exceptions=True)
    accepted = {number: it for number, it in enumerate(answers) if not isinstance(it, Exception)}
    assert len(accepted) == 20
    assert {(it.status, it.code) for it in answers if isinstance(it, Exception)} == {(402, "budget_exceeded")}
    assert sorted(Decimal(it.budget_left) for it in accepted.values()) == [Decimal(it) / 4 for it in range(20)]
    assert [(await submit(number)).job_id for number in accepted] == [it.job_id for it in accepted.values()]
    assert await used(relay, "ann") == 5
    unpriced = await refusal(relay.client.submit("replicate", UNPRICED, {}, key="unpriced", user="ann"))
    assert (unpriced.status, unpriced.code) == (402, "price_missing")

    # What was not billed is given back, and erasure gives nothing back.
    failed, completed, *_ = [await relay.when(it, lambda now: now.state == "running") for it in accepted.values()]
    await relay.sim.finish(failed.provider_job_id, "failed")
    await relay.sim.finish(completed.provider_job_id)
    await relay.all_ended([failed, completed])
    await relay.client.send(calls.erase_job(completed.job_id))
    assert await used(relay, "ann") == Decimal("4.75")
    await relay.client.send(calls.steer(failed.job_id, "retry"))
    assert (await refusal(submit(201))).code == "budget_exceeded"
    await eventually(lambda: len(relay.sim.bills) == 21)

    # A budget that comes later counts what the period has already cost.
    await relay.run(user="bob")
    assert (await relay.client.send(calls.set_budget("bob", "0.3", "day"))).left == "0.05"
    assert (await refusal(relay.submit(user="bob"))).code == "budget_exceeded"
    assert (await relay.client.send(calls.remove_budget("bob"))).removed
    assert (await relay.run(user="bob")).cost.amount == "0.25"


async def test_budgets_in_the_settings_cover_fallbacks_and_shadows(idle_relay):
    relay = idle_relay
    spare = await relay.add_account("spare", ReplicateSim(run_seconds=0.02))
    target = f'model = "{MODEL}"\nprovider ='
    await priced(
        relay,
        f"""
        [tenants.default]
        budget = {{ amount = 1.25, period = "total" }}
        [providers.replicate.budget]
        amount = 0.5
        [providers.spare]
        prices = {{ "acme/*" = {{ per_job = 0.1 }} }}
        budget = {{ amount = 0.5, period = "day" }}
        [[routes.safe.targets]]
        {target} "replicate"
        [[routes.safe.targets]]
        {target} "spare"
        fallback = true
        [routes.trial]
        shadow_safe = true
        [[routes.trial.targets]]
        {target} "replicate"
        [routes.trial.shadow]
        {target} "spare"
        share = 1
        jobs_per_day_max = 10
        """,
    )

    async def run(route, key):
        return await relay.ended(await relay.client.submit_to_route(route, {}, key=key, user="ann"))

    await run("trial", "shadowed")
    (shadow,) = await relay.all_ended((await relay.client.send(calls.jobs(shadows=True))).items)
    assert (shadow.user, shadow.cost.amount) == ("ann", "0.1")
    assert [(await run("safe", f"{it}")).provider for it in range(5)] == ["replicate"] + ["spare"] * 4
    error = await refusal(run("safe", "too many"))
    assert (error.code, "account 'replicate'" in str(error)) == ("budget_exceeded", True)
    assert (len(relay.sim.bills), len(spare.bills)) == (2, 5)
    (row,) = await usage(relay)
    assert (row.jobs, row.shadows, row.cost, row.shadow_cost) == (6, 1, "1", "0.1")
    page = (await relay.http.get("/metrics")).text
    assert 'jobrelay_budget_used{name="default",scope="tenant"} 0.9' in page
    assert 'jobrelay_budget_used{name="spare",scope="account"} 0.5' in page


async def test_a_provider_job_that_outlives_its_job_is_counted_late_and_once(idle_relay):
    relay = idle_relay
    relay.configure({"timing.end_grace_seconds": 0.2})
    relay.sim.faults.update({"missing_webhook": 1, "hanging_cancel": 1})
    await priced(relay)
    await relay.client.send(calls.set_budget("ann", 1))
    job = await relay.when(await relay.submit({"hold": True}, user="ann"), lambda it: it.provider_job_id)
    await relay.client.cancel(job.job_id)
    assert (await relay.ended(job)).cost is None and await used(relay, "ann") == Decimal("0.25")

    await relay.sim.finish(job.provider_job_id)
    assert (await relay.when(job, lambda it: it.cost)).cost.amount == "0.25"
    (row,), (event,) = await usage(relay), await relay.completions()
    assert (row.jobs, row.unpriced, row.cost, row.late_cost, event["data"]["cost"]) == (1, 0, "0.25", "0.25", None)
    assert await used(relay, "ann") == Decimal("0.25")


async def test_a_duplicate_is_billed_and_a_recovery_brings_totals_and_groups_back(idle_relay):
    relay = await priced(idle_relay)
    await relay.client.send(calls.set_budget("ann", "0.75"))
    doubled = await relay.held(user="ann", group="ended")
    backup = await dump(relay)
    await relay.foreign_prediction(webhook=relay.sim.predictions[doubled.provider_job_id].webhook)
    await eventually(lambda: relay.sql("SELECT FROM jobs WHERE billing::text LIKE '%\"amount\":%'"))
    await relay.sim.finish(doubled.provider_job_id)
    assert (await relay.ended(doubled)).cost.amount == "0.5"
    await relay.client.send(calls.close_group("ended"))
    ended = await relay.client.send(calls.group("ended", wait_seconds=60))
    still_open = await relay.held(user="ann", group="closed")
    await relay.client.send(calls.close_group("closed"))

    await relay.published()
    before = await usage(relay, "user")
    await restore(relay, backup)
    await relay.start()
    await eventually(lambda: relay.sql("SELECT FROM publisher WHERE recovered_at IS NOT NULL"), 60)
    assert (await relay.client.send(calls.group("closed"))).closed_at
    assert await usage(relay, "user") == before and await relay.client.send(calls.group("ended")) == ended
    assert (await refusal(relay.submit(user="ann"))).code == "budget_exceeded"

    await relay.sim.finish(still_open.provider_job_id)
    assert (await relay.client.send(calls.group("closed", wait_seconds=60))).ended_at
    await relay.published()
    assert sorted(event["subject"] for event in await relay.events("groups")) == ["closed", "ended"]
    assert (await usage(relay))[0].cost == "0.75" and len(relay.sim.bills) == 3


async def test_priority_goes_first_and_a_users_jobs_take_turns(idle_relay, monkeypatch):
    relay = idle_relay
    for module in ("leases", "parking"):
        monkeypatch.setattr(f"jobrelay.ledger.{module}.OLDEST_FIRST_SHARE", 0)
    relay.configure({"providers.replicate.jobs_in_flight_max": 1})
    await relay.start(without("submitter"))
    backfill = await relay.submit_many(6, priority=-1)
    plain, paying = await relay.submit(), await relay.submit(priority=5)
    await relay.restart()
    ended = await relay.all_ended([paying, plain, *backfill])
    assert list(relay.sim.jobs)[:2] == [it.provider_job_id for it in ended[:2]]

    # The share that ignores priority serves the oldest job, however low it is.
    monkeypatch.setattr("jobrelay.ledger.leases.OLDEST_FIRST_SHARE", 1)
    await relay.client.send(calls.steer_provider("replicate", "pause"))
    low, high = await relay.submit(priority=-9), await relay.submit(priority=9)
    await relay.client.send(calls.steer_provider("replicate", "resume"))
    ended = await relay.all_ended([low, high])
    assert list(relay.sim.jobs)[-2:] == [it.provider_job_id for it in ended]

    await relay.restart({"providers.replicate.jobs_in_flight_max": None, "tenants.default.user_jobs_in_flight_max": 2})
    first, second = [await relay.held(user="ann") for _ in range(2)]
    late, urgent = [await relay.submit({"hold": True}, user="ann", priority=it) for it in (0, 1)]
    assert (await relay.run(user="bob")).state == "completed"
    assert [(await relay.client.get(it.job_id)).waiting.on for it in (late, urgent)] == ["earlier_job"] * 2
    await relay.sim.finish(first.provider_job_id)
    await relay.when(urgent, lambda it: it.state == "running")
    assert (await relay.client.get(late.job_id)).provider_job_id is None
    await relay.client.cancel(second.job_id)
    await relay.when(late, lambda it: it.state == "running")


async def test_a_filter_never_widens_and_a_user_is_erased_whole(tenant):
    async def listed(**filters):
        return {it.job_id async for it in tenant.client.each(calls.jobs(**filters))}

    upload = (await tenant.http.post("/v1/files?user=ann", content=b"her photo")).json()
    first = await tenant.run(user="ann", action="paint")
    chained = await tenant.run({"status": "failed"}, after=first.job_id)
    retry = await tenant.ended(await tenant.client.send(calls.steer(chained.job_id, "retry")))
    headers = {"Jobrelay-User": "bób".encode(), "Jobrelay-Group": "g", "Jobrelay-Priority": "3"}
    path = "/replicate/v1/models/acme/other/predictions"
    made = await tenant.http.post(path, json={"input": {}}, headers=headers | {"Jobrelay-Metadata": '{"order": 7}'})
    bobs = await tenant.client.wait(made.json()["id"])
    assert (bobs.user, bobs.group, bobs.priority, bobs.metadata) == ("bób", "g", 3, {"order": 7})
    for bad in ({"Jobrelay-Priority": "high"}, {"Jobrelay-User": ""}, {"Jobrelay-Metadata": "[1]"}):
        assert (await tenant.http.post(path, json={"input": {}}, headers=bad)).status_code == 422
    page = await tenant.http.get("/replicate/v1/predictions", headers=headers)
    assert [it["id"] for it in page.json()["results"]] == [bobs.job_id]

    anns = {first.job_id, chained.job_id, retry.job_id}
    assert await listed(user="ann") == anns == await listed(until=bobs.created_at.isoformat())
    assert await listed(model="acme/other") == {bobs.job_id} == await listed(since=bobs.created_at.isoformat())
    assert await listed(action="paint") == {first.job_id} == await listed(state="completed,running", user="ann")
    assert await listed(state=["failed", "canceled"]) == anns - {first.job_id}
    for query in ("usr=ann", "user=", "user=ann&user=bob", "state=done", "state="):
        assert (await tenant.http.get(f"/v1/jobs?{query}")).status_code == 400, query
    document = (await tenant.http.get("/openapi.json")).json()
    for path, methods in document["paths"].items():
        for method in methods if "{token}" not in path else ():
            answer = await tenant.http.request(method, f"{path}?usr=ann")
            assert answer.json()["code"] == "unknown_parameter", (method, path)

    for scope in ({"user": None}, {"user": ""}, {"source_id": None}):
        body = orjson.dumps({"tenant": tenant.tenant, **scope})
        assert (await tenant.http.post("/v1/erasures", content=body)).status_code == 400
    for call in (
        lambda: calls.erase(tenant.tenant, None),
        lambda: calls.jobs(user=None),
        lambda: calls.jobs(tenant=None),
    ):
        with pytest.raises(Exception, match="To mean all, leave it out"):
            call()
    receipt = await tenant.client.send(calls.erase(tenant.tenant, user="ann"))
    assert (receipt.jobs_erased, (await tenant.http.get(upload["url"])).status_code) == (3, 404)
    assert (await tenant.client.get(bobs.job_id)).erased_at is None
