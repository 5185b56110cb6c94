"""The console as an on-call engineer and a support agent use it. The tests share an installation and a browser."""

import asyncio
import re
import secrets
from contextlib import asynccontextmanager

import httpx
import pytest
import pytest_asyncio
from aiohttp import web
from playwright.async_api import expect

from jobrelay.client import calls
from jobrelay.console import retries
from jobrelay.service import browsing
from jobrelay.sim.fal import FalSim
from jobrelay.sim.replicate import ReplicateSim
from tests.support.browser import find_chromium, open_browser
from tests.support.console import Visitor, twins_in_review
from tests.support.endpoint import Endpoint
from tests.support.relay import MODEL, Relay
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

VERSIONED = "acme/painter:" + "0123456789abcdef" * 4
SETTINGS = """
providers.main.prices = { "*" = { per_job = 0.25 } }
providers.replicate.prices = { "*" = { per_job = 0.04 } }
[routes.paint]
shadow_safe = true
shadow = { provider = "spare", model = "acme/shadow", share = 1, jobs_per_day_max = 100 }
targets = [{ provider = "main", model = "acme/new" }, { provider = "main", model = "acme/reserve", fallback = true }]
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stage(cluster, tmp_path_factory):
    await asyncio.to_thread(cluster.ensure_running)
    async with Relay(cluster, tmp_path_factory.mktemp("console")) as relay, open_browser(find_chromium()) as browser:
        accounts = ("main", "spare", "well", "unwell", "down")
        relay.sims = {name: await relay.add_account(name, ReplicateSim(run_seconds=0.02)) for name in accounts}
        relay.sims["fal"] = await relay.add_account("fal", FalSim(), user_id=FalSim.user_id)
        relay.use_file(SETTINGS)
        await relay.start()
        yield relay, browser


@pytest.fixture
def relay(stage):
    return stage[0]


@pytest_asyncio.fixture(loop_scope="module")
async def visit(stage):
    """Log in with a new key. All the visitors of one test have the same new tenant."""
    (relay, browser), tenant, visitors = stage, f"tenant-{secrets.token_hex(4)}", []

    async def visit(role="tenant", url=relay.url):
        visitors.append(await Visitor.log_in(relay, browser, url, tenant, role))
        return visitors[-1]

    yield visit
    for visitor in visitors:
        await visitor.page.context.close()
    assert [error for visitor in visitors for error in visitor.errors] == []


async def run(relay, me, count, script=None, provider="main", model=MODEL, **options):
    keys = [secrets.token_hex(4) for _ in range(count)]
    jobs = [await me.client.submit(provider, model, {"n": it, "sim": script or {}}, key=it, **options) for it in keys]
    return await relay.all_ended(jobs)


async def test_the_overview_leads_with_what_is_wrong(relay, visit):
    me = await visit("operator")
    relay.sims["down"].faults.outage = 503
    for key in "abcd":
        await me.client.submit("down", VERSIONED, {"n": key}, key=key)
    await run(relay, me, 4, provider="well")
    failed = await run(relay, me, 4, {"status": "failed"}, provider="unwell")
    await eventually(lambda: relay.sql("SELECT FROM rate_limits WHERE provider = 'down' AND is_outage"))
    await me.client.submit("down", VERSIONED, {}, key="waits")  # A hold lapses unless a job waits behind it.

    await me.open("", last="1h")
    problems = me.page.locator("#overview > :first-child li")
    await expect(problems.filter(has_text="down is held")).to_contain_text("503")
    await expect(problems.filter(has_text=f"{VERSIONED} at down is failing")).to_contain_text("503")
    failing = problems.filter(has_text=f"{MODEL} at unwell is failing")
    await expect(failing).to_contain_text("4 failed and 0 completed")
    await expect(failing).to_contain_text(failed[0].error.message)
    await expect(problems.filter(has_text="at well")).to_have_count(0)
    for account, status in {"well": "healthy", "unwell": "failing", "down": "held"}.items():
        await expect(me.page.get_by_role("row", name=re.compile(f"^{account} ")).locator(".state")).to_have_text(status)
    await me.assert_fits()

    # A button keeps the period, and its notice is shown once.
    await me.press("Pause", within=me.page.get_by_role("row", name=re.compile("^well ")))
    await me.is_told("You paused well")
    assert me.page.url.endswith("?last=1h")
    await me.page.reload()
    await expect(me.page.get_by_role("status")).to_have_count(0)
    await me.open("/log", subject="well")
    await expect(me.page.get_by_role("row", name="provider.pause")).to_contain_text("console")
    await me.assert_fits()


async def test_every_figure_opens_the_jobs_that_it_counts(relay, visit):
    me = await visit()

    async def routed(key, **script):
        return await me.client.submit_to_route("paint", {"n": key, "sim": script}, key=key, group="batch")

    async def shadows_ended(count):
        query = "SELECT FROM jobs WHERE shadow_of IS NOT NULL AND tenant = %s AND finished_at IS NOT NULL"
        return len(await relay.sql(query, me.tenant)) == count

    relay.sims["spare"].faults.fail_next = {"create": [422]}
    await relay.all_ended([await routed(key) for key in "abc"])
    relay.sims["main"].faults.fail_next = {"create": [422]}
    assert (await relay.ended(await routed("falls back"))).model == "acme/reserve"
    await eventually(lambda: shadows_ended(4))
    hung, _ = await routed("hangs", hold=True), await routed("runs", hold=True)
    old, erased, _ = await run(relay, me, 3, {"status": "failed"}, group="batch")
    await me.client.erase_job(erased.job_id)
    await relay.sql("UPDATE jobs SET finished_at = now() - interval '2 hours' WHERE job_id = %s", old.job_id)
    # Beside jobs that took five minutes, only this shadow counts as hung, however slowly the test runs.
    backdate = "UPDATE jobs SET created_at = created_at - make_interval(mins => %s) WHERE "
    await relay.sql(backdate + "tenant = %s AND state = 'completed'", 5, me.tenant)
    await relay.sql(backdate + "shadow_of = %s", 30, hung.job_id)

    await me.open("", last="1h")
    await expect(me.page.locator(".tile strong")).to_have_text(["4", "1", "2", "0"])
    assert await me.figures_that_hold() == [1, 3, 1, 1, 4, 1, 2]
    await me.open("/groups")
    assert await me.figures_that_hold() == [2, 4, 2]

    await me.open("/routes")
    assert await me.figures_that_hold() == [3, 2, 1, 3, 1, 2, 1]
    await expect(me.page.locator("#arms .lead small")).to_have_text(["100% of new jobs", "fallback only", "shadow"])
    verdict = (await relay.command("compare", "--tenant", me.tenant, expect=1)).stdout
    breaches = await me.page.locator("#verdict li").all_inner_texts()
    assert "acme/shadow at spare leaves 16.7% of jobs hanging, against 0.0%." in breaches
    assert [it for it in breaches if it not in verdict] == []
    await me.assert_fits()


async def test_a_bulk_retry_pays_once_and_says_so(relay, visit, monkeypatch):
    for module in (retries, browsing):
        monkeypatch.setattr(module, "RETRIES_MAX", 3)
    me, other = await visit(), await visit()
    failed = await run(relay, me, 5, {"status": "failed"}, model=VERSIONED)

    async def retried():
        jobs = await relay.all_ended([job async for job in me.client.each(calls.jobs())])
        return sorted(job.retry_of for job in jobs if job.retry_of)

    for visitor in (me, other):
        await visitor.open("/jobs", state="failed", model=VERSIONED)
        await visitor.press("Retry all failed…", "link")
    await expect(me.main).to_contain_text("the provider bills it: about 0.75 USD")
    await me.assert_fits()
    await me.page.get_by_role("button", name="Retry 3 jobs").dblclick()
    await me.is_told("Retried 3 jobs, each once.")
    await other.press("Retry 3 jobs")
    await other.is_told("3 of those retries came from an earlier request")
    assert len(await retried()) == 3

    # The retries have failed by now. Neither the next preview nor the way back offers them.
    await me.page.reload()
    await me.press("Retry 2 jobs")
    await me.is_told("Retried 2 jobs")
    assert "state=failed" in me.page.url and "model=acme" in me.page.url
    assert await retried() == sorted(job.job_id for job in failed)
    await me.page.go_back()
    await expect(me.page.locator("h1")).to_have_text("Nothing to retry")
    await me.open("/retry")
    await expect(me.page.locator("h1")).to_have_text("Nothing to retry")
    await me.press("Include those retries", "link")
    await expect(me.page.locator("h1")).to_have_text("Retry 3 jobs?")


async def test_a_stale_page_is_told_what_really_happened(relay, visit, monkeypatch):
    monkeypatch.setattr("jobrelay.workers.live.READ_SECONDS", 60)  # This page reads the logs only once.
    me = await visit()
    job = await relay.held(client=me.client, provider="main", user="ann")
    await me.page.route("**/jobs/job_*", lambda it: it.abort() if "x-refresh" in it.request.headers else it.fallback())
    await me.open(f"/jobs/{job.job_id}")
    await expect(me.page.locator("#logs pre")).not_to_be_empty()
    await expect(me.main).to_contain_text("in the order of the log")

    await relay.sql("UPDATE console_sessions SET expires_at = now() WHERE key_id = %s", me.key_id)
    await me.press("Cancel")
    await me.is_told("your action was not carried out")
    await me.enter_key()
    await me.is_told("your action was not carried out")
    assert me.page.url.endswith(job.job_id) and not (await me.client.get(job.job_id)).cancel_requested

    async def is_announced():
        return job.job_id in [event["subject"] for event in await relay.events()]

    await relay.sims["main"].finish(job.provider_job_id)
    await eventually(is_announced)  # The page of an ended job reads Kafka only once.
    job = await relay.ended(job)
    await me.press("Cancel")
    await me.is_told("Nothing changed: the job had already ended as completed.")
    await expect(me.page.locator("#facts")).to_contain_text(f"Ended{job.finished_at:%Y-%m-%d %H:%M:%S}")
    await expect(me.page.locator("#facts")).to_contain_text("Cost0.25 USD")
    async with me.page.expect_download() as download:
        await me.page.get_by_role("link", name="Download").click()
    assert (await download.value).suggested_filename == job.output_assets[0].name
    await expect(me.main).to_contain_text("Committed to")
    await me.assert_fits()


async def test_a_review_offers_what_its_reader_can_do_at_a_stated_cost(relay, visit):
    me, other, tenant = await visit("operator"), await visit("operator"), await visit()
    first, second = await twins_in_review(relay, tenant.client, MODEL, {"prompt": "twins"})
    # A later search would replace the second review, once one of its candidates is taken.
    put_off = "UPDATE tasks SET due_at = now() + interval '1 hour' WHERE job_id = %s AND lease_id IS NULL RETURNING 1"
    await eventually(lambda: relay.sql(put_off, second.job_id))
    await tenant.open(f"/reviews/{first.review_id}")
    await expect(tenant.page.locator(".choice > button")).to_have_text(["Resend", "Fail"])
    await expect(tenant.main).to_contain_text("A new bill of about 0.04 USD, on top of the first if that arrived.")
    await tenant.open("/reviews")
    await expect(tenant.main).not_to_contain_text("bind")

    for visitor, reason in ((me, "mine"), (other, "seen in the dashboard")):
        await visitor.open("/reviews", tenant=me.tenant)
        await visitor.page.locator(f"a[href*='{first.review_id}']").click()
        await visitor.page.get_by_label("Reason").fill(reason)
    await expect(me.page.locator("dl").first).to_contain_text(me.tenant)
    await me.press("Bind to this one", within=me.page.locator(".candidate").first)
    await me.is_told("You resolved the review")
    assert me.page.url.endswith(f"/reviews?tenant={me.tenant}")
    await other.press("Bind to this one", within=other.page.locator(".candidate").first)
    await expect(other.page.get_by_role("alert")).to_contain_text("not recorded. You wrote: seen in the dashboard")

    await me.open(f"/reviews/{second.review_id}")
    await expect(me.page.locator(".candidate", has_text=f"Taken by {first.job_id}")).not_to_contain_text("Bind")
    await expect(me.page.get_by_role("button", name="Bind to this one")).to_have_count(1)
    await me.assert_fits()
    await me.page.get_by_label("The provider's id").fill("two words")
    await me.press("Bind")
    await expect(me.page.get_by_role("alert")).to_contain_text("“Provider job id” must be up to 256 letters")


async def test_reviews_are_decided_in_bulk(relay, visit):
    me = await visit()
    await run(relay, me, 1, source={"id": "doc", "version": 9})
    stale = [await me.client.submit("main", MODEL, {"v": n}, source={"id": "doc", "version": n}) for n in (1, 2)]
    await me.open("/reviews", reason="superseded_unsent")
    await me.press("Decide all…", "link")
    await expect(me.page.locator(".choice", has_text="Resend")).to_contain_text("Resolves 2 reviews. 2 new bills.")
    await me.assert_fits()
    await me.press("Dismiss")
    await me.is_told("You resolved 2 reviews with dismiss.")
    assert me.page.url.endswith("?reason=superseded_unsent")
    assert [job.state for job in await relay.all_ended(stale)] == ["canceled"] * 2


async def test_spend_users_and_groups(relay, visit):
    me = await visit()
    await run(relay, me, 2, user="ann", model=VERSIONED)
    await run(relay, me, 1, user="bob")
    held = await relay.held(client=me.client, provider="main", group="spring / 1")

    await me.open("/spend")
    await expect(me.page.locator(".tile strong").first).to_have_text("0.75 USD")
    await expect(me.page.locator(".chart rect.cost").first).to_be_visible()
    await me.assert_fits()
    await me.press(VERSIONED, "link")
    await expect(me.page.locator("#jobs tbody tr")).to_have_count(2)

    await me.open("/search", q="ann")
    await me.page.get_by_label("Amount").fill("0,5")
    await me.press("Set budget")
    await expect(me.page.get_by_role("alert")).to_have_text("“Amount” must be a number such as 5 or 0.25.")
    await me.press("Back", "link")
    await me.page.get_by_label("Amount").fill("0.5")
    await me.page.get_by_label("Period").select_option("total")
    await me.press("Set budget")
    await me.is_told("You set the budget to 0.50 USD, which left 0.00 USD.")
    await me.assert_fits()
    await me.open("/spend", by="user")
    await expect(me.page.locator("#budgets")).to_contain_text("0.50 of 0.50 USD in all, used up")

    await me.open("/groups")
    await me.assert_fits()
    await me.press("spring / 1", "link")
    await me.press("Cancel its jobs")
    await me.is_told("asked to cancel its 1 open job.")
    assert (await relay.ended(held)).state == "canceled"


async def test_dead_letters_are_retried_or_discarded_and_a_fal_job_is_adopted(relay, visit):
    me, fal = await visit("operator"), relay.sims["fal"]
    await relay.post_webhook({"note": "no id"})
    created = await relay.http.post(
        f"{fal.base_url}/{fal.model}",
        params={"fal_webhook": f"{relay.url}/webhooks/fal"},
        json=fal.job_input(),
        headers={"Authorization": f"Key {fal.api_key}"},
    )
    await eventually(lambda: relay.sql("SELECT FROM dead_letters, unmatched_events WHERE provider = 'fal'"))

    await me.open("/dead-letters")
    await me.assert_fits()
    await me.press("Retry")
    await me.is_told("Applied 0 dead letters. Not done for 1.")
    await me.press("Discard")
    await me.is_told("Discarded 1 dead letter.")
    await expect(me.main).to_contain_text("No dead letters.")

    await me.press("Unmatched", "link")
    await me.assert_fits()
    row = me.page.get_by_role("row", name=created.json()["request_id"])
    await row.get_by_label("Model").fill(fal.model)
    await me.press("Adopt", within=row)
    await me.is_told("You adopted")
    assert len((await me.client.wait(me.page.url.rpartition("/")[2], 60)).output_assets) == 1


@asynccontextmanager
async def proxy_under(prefix, target):
    strays = []

    async def forward(request):
        if not request.raw_path.startswith(f"{prefix}/"):
            strays.append(request.raw_path)
            return web.Response(status=404)
        headers = {**request.headers, "x-forwarded-prefix": prefix}
        url = target + request.raw_path.removeprefix(prefix)
        answer = await http.send(httpx.Request(request.method, url, headers=headers, content=await request.read()))
        return web.Response(status=answer.status_code, headers=answer.headers.multi_items(), body=answer.content)

    async with httpx.AsyncClient(trust_env=False, timeout=60) as http, Endpoint(forward) as proxy:
        yield proxy.url + prefix, strays


async def test_it_works_under_a_path_prefix(relay, visit):
    async with proxy_under("/ops/jobs.v1", relay.url) as (url, strays):
        me = await visit(url=url)
        (job,) = await run(relay, me, 1)
        await me.press("Jobs", "link")
        await me.press(job.job_id, "link")
        await expect(me.page.locator(".preview img")).to_have_js_property("naturalWidth", 64)
        await expect(me.page.locator(".heard .won")).to_have_count(1)
        await me.press("Erase")
        await me.is_told("You erased the job.")
        await me.press("Log out")
        assert me.page.url == f"{url}/console/login" and strays == []
