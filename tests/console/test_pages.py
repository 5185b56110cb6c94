"""What the console's pages say and do."""

import re
import shlex
from collections import Counter
from datetime import UTC, datetime
from unittest.mock import Mock

import pytest
from aiohttp import web
from starlette.datastructures import Headers
from starlette.requests import Request

from jobrelay.console import charts, comparisons
from jobrelay.console.site import Site
from jobrelay.console.templating import duration, excerpt
from jobrelay.kafka import keyed
from jobrelay.ledger.browsing import Ends
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.health import ModelHealth
from jobrelay.schemas.names import new_id
from jobrelay.service import browsing, trends
from tests.support.console import ROUTE, Person, jobs_in, words_of
from tests.support.endpoint import Endpoint
from tests.support.waiting import eventually

NO_POLLS = {"timing.poll_first_with_webhooks_seconds": 120}


async def test_lists_search_and_bulk_retry(relay, monkeypatch):
    monkeypatch.setattr(browsing, "PAGE", 3)
    me = await Person.log_in(relay, relay.api_key)
    assert "No jobs yet" in await me.reads("/jobs") and "No job ended" in await me.reads("")
    alice = relay.client_with(await relay.new_key("alice"))
    early = await relay.run(client=alice, key=None, source={"id": "doc 7/ü", "version": 2})
    between = datetime.now(UTC).isoformat()
    failed = await relay.all_ended(await relay.submit_many(4, {"status": "failed"}))
    failed_ids = sorted((job.job_id for job in failed), reverse=True)

    async def listed(**filters):
        page, found = await me.get("/jobs", **filters), []
        while following := re.search(r'rel="next" href="/console([^"]+)"', page.text):
            found, page = found + jobs_in(page), await me.get(following[1].replace("&amp;", "&"))
        return found + jobs_in(page)

    assert await listed(last="1h", provider="replicate") == [*failed_ids, early.job_id]
    assert await listed(state="failed") == await listed(since=between) == failed_ids
    assert await listed(tenant="alice") == await listed(until=between) == [early.job_id]
    by_end = [job.job_id for job in sorted(failed, key=lambda it: (it.finished_at, it.job_id), reverse=True)]
    assert await listed(ended_since=between) == by_end and await listed(ended_until=between) == [early.job_id]
    assert await listed(provider="other") == await listed(model="other") == await listed(until="0001-01-01") == []
    assert "Completed 0 Failed 4" in await me.reads("/jobs", since=between)
    for bad in ({"state": "done"}, {"since": "noon"}, {"last": "1y"}, {"tenant": "a\x00"}, {"cursor": "x" * 300}):
        assert re.search(r"must be (one of|plain text)|is not a time", await me.reads("/jobs", 400, **bad))
    await me.get("/search", 400, q="a\x00")
    await me.get("/nothing-here", 404)

    ids = (early.job_id, early.provider_job_id, early.request_key, "doc 7/ü", early.output_assets[0].asset_id)
    for text in (*ids, f" {early.job_id.replace('job_', 'evt_')} "):
        assert (await me.get("/search", 303, q=text)).headers["location"] == f"/console/jobs/{early.job_id}"
    assert "Nothing has this id" in await me.reads("/search", q=new_id("job"))

    took = duration((early.finished_at - early.created_at).total_seconds())
    assert f"Completed 1 median {took} · p95 {took} Failed 4 80.0%" in await me.reads("", last="1h")
    with monkeypatch.context() as patch:
        patch.setattr(trends, "JOBS_READ_MAX", 2)
        assert "so the counts and charts cover the last" in await me.reads("", last="7d")

    # Paused, so that no retry fails in its turn and joins the count.
    await me.post("/providers/replicate/pause")
    assert "replicate paused" in await me.reads("")
    retried = (await me.post(f"/jobs/{failed_ids[0]}/retry")).headers["location"].removeprefix("/console")
    assert "Waits on a stopped account" in await me.reads(retried) and "a stopped account" in await me.reads("/jobs")
    assert "2 of those selected" in await me.reads("/retry", job=[early.job_id, *failed_ids[:2]])
    now = datetime.now(UTC).isoformat()
    preview = await me.get("/retry", state="failed", as_of=now)
    assert "Retry 3 jobs?" in words_of(preview) and sorted(jobs_in(preview), reverse=True) == failed_ids[1:]
    assert await me.is_told("/retry", job=jobs_in(preview)) == "Retried 3 jobs, each once."
    again = await me.is_told("/retry", job=[*failed_ids, early.job_id])
    assert "4 of those retries came from an earlier request" in again and "this one is completed" in again
    assert "already had this job as its retry" in await me.is_told(f"/jobs/{failed_ids[0]}/retry")
    assert "replicate was already paused" in await me.is_told("/providers/replicate/pause")
    assert "Nothing to retry" in await me.reads("/retry", as_of=now) and len(relay.calls("create")) == 5
    await me.post("/providers/replicate/resume")
    await eventually(lambda: len(relay.calls("create")) == 9)


async def test_one_jobs_page_and_the_events_that_moved_no_job(idle_relay, monkeypatch):
    relay = idle_relay
    relay.configure({**NO_POLLS, "callbacks.private_hosts": "127.0.0.1"})
    relay.sim.faults.update({"missing_webhook": 1})
    await relay.start()
    me = await Person.log_in(relay, relay.api_key)

    async def commands(path):
        return re.findall(r"<code>jobrelay ((?:jobs )?[\w-]+)", (await me.get(path)).text)

    async def accept(request):
        return web.Response(status=204)

    async with Endpoint(accept) as endpoint:
        job = await relay.submit({"hold": True}, callback_url=endpoint.url)
        job = await relay.when(job, lambda it: it.provider_job_id)
        page, sim_id = f"/jobs/{job.job_id}", job.provider_job_id
        assert await commands(page) == ["jobs poll", "jobs cancel", "erase"]
        assert "Waits on the provider · next poll in" in await me.reads(page)
        for _ in range(2):
            await relay.sim.send_webhook(sim_id, "processing")
        await relay.when(job, lambda it: it.state == "running")
        await relay.sim.finish(sim_id, webhook=False)
        await me.post(f"{page}/poll")
        job = await relay.ended(job)
        for status in ("succeeded", "processing", "failed"):
            await relay.sim.send_webhook(sim_id, status)
        await relay.review("conflicting_ends")
        await me.post(f"{page}/resend-callback")

        async def delivered():
            return "delivered on try 1" in (await me.reads(page)).partition(f"Callback {endpoint.url}")[2]

        await eventually(delivered)

    assert await commands(page) == ["jobs resend-callback", "erase"]
    story, (asset,) = await me.reads(page), job.output_assets
    assert asset.sha256 in story and asset.key in story and "Review: conflicting ends" in story
    assert "confirmed the provider reports succeeded, and that end stands" in story
    (completion,) = await eventually(lambda: relay.records("completions"))
    events = await me.reads(f"{page}/events")
    assert re.findall(r"s (webhook|poll) (\w+) (\w+)", events) == [
        ("webhook", "processing", "moved"),
        ("webhook", "processing", "duplicate"),
        ("poll", "succeeded", "won"),
        ("webhook", "succeeded", "duplicate"),
        ("webhook", "processing", "late"),
        ("webhook", "failed", "conflict"),
    ]
    assert f"partition {completion.partition()}, offset {completion.offset()}" in events
    assert '"type": "jobrelay.job.completed"' in events and "may be missing" not in events
    with monkeypatch.context() as patch:
        patch.setattr(keyed, "RECORDS_READ_MAX", 2)
        assert "may be missing" in await me.reads(f"{page}/events")
        patch.setattr(keyed, "plan", Mock(side_effect=Unavailable("Kafka is unavailable", "broker-7 is down")))
        assert "Kafka is unavailable. Try again" in await me.reads(f"{page}/events", 503) and await me.get(page)

    await me.post(f"{page}/erase")
    assert await commands(page) == [] and "picture" not in await me.reads(page) + await me.reads(f"{page}/events")
    await me.get(f"/assets/{asset.asset_id}", 404)

    foreign = await relay.foreign_prediction()
    await relay.sim.send_webhook(foreign, url=f"{relay.url}/webhooks/replicate")
    await relay.post_webhook({"note": "<b>no id</b>"})

    async def shown(path, text):
        return await me.reads(path) if text in await me.reads(path) else None

    await eventually(lambda: shown("/dead-letters", "<b>no id</b>"))
    offered = re.search(r"jobrelay (jobs submit .*) Discard", await eventually(lambda: shown("/unmatched", foreign)))[1]
    adopted = (await me.post("/unmatched", provider="replicate", provider_job_id=foreign)).headers["location"]
    assert re.search(r"job_\w+", adopted)[0] in (await relay.command(*shlex.split(offered))).stdout
    assert foreign not in await me.reads("/unmatched")


async def test_a_canary_and_a_shadow_are_shown_side_by_side(idle_relay, monkeypatch):
    relay = idle_relay
    relay.use_file(ROUTE)
    await relay.start()
    me = await Person.log_in(relay, relay.api_key)
    assert "This route has had no job" in await me.reads("/routes")
    await me.get("/routes", 404, route="sketch")
    plain = await relay.run()
    keys = [f"order-{number}" for number in range(8)]
    jobs = await relay.all_ended([await relay.client.submit_to_route("paint/v1", {"n": it}, key=it) for it in keys])

    async def all_shadows_ended():
        return await relay.sql("SELECT count(finished_at) FROM jobs WHERE shadow_of IS NOT NULL") == [(8,)]

    await eventually(all_shadows_ended)
    page = await me.get("/routes", route="paint/v1")
    shown, counts = words_of(page), Counter(job.model for job in jobs)
    for model in ("acme/painter", "acme/canary"):
        assert f"{model} at replicate 50% of new jobs {counts[model]} 0 0.0%" in shown
        assert f"{model} at replicate acme/shadow at replicate {counts[model]} 100.0% 100.0% 100.0%" in shown
    pairs = [re.findall(r'<img src="/console/assets/(\w+)', it) for it in page.text.split('"results pair"')[1:]]
    shadow_files = await relay.sql(
        "SELECT asset_id FROM assets JOIN jobs USING (job_id) WHERE shadow_of IS NOT NULL ORDER BY shadow_of DESC"
    )
    assert pairs == [[job.output_assets[0].asset_id, *it] for job, it in zip(jobs[::-1], shadow_files, strict=True)]
    monkeypatch.setattr(comparisons, "JOBS_MAX", 3)
    assert "of the newest 3 jobs" in await me.reads("/routes")

    routed = [job.job_id for job in jobs[::-1]]
    assert jobs_in(await me.get("/jobs", route="paint/v1")) == routed
    assert jobs_in(await me.get("/jobs")) == [*routed, plain.job_id] and "Completed 9 " in await me.reads("/jobs")
    (shadow_id,) = set(jobs_in(await me.get(f"/jobs/{routed[0]}")))
    assert f"Shadow of {routed[0]}" in await me.reads(f"/jobs/{shadow_id}")


def test_charts_stack_bars_and_break_lines_at_gaps():
    steps = [Ends(10, 5, 0, 1, 2), Ends(1, 0, 0, 3, 4), Ends(), Ends(1, 0, 0, 2, 2), *[Ends()] * 56]
    since, until = (datetime(2030, 1, 1, hour, tzinfo=UTC) for hour in (0, 1))
    trend = trends.Trend(since, until, 60, steps, Ends(), [], shortened=False)
    throughput, latency = charts.throughput(trend), charts.latency(trend)
    assert [label for _, label in throughput.levels + latency.levels] == ["0", "10", "20", "0 s", "2 s", "4 s"]
    assert throughput.bars[:2] == [("completed", 0, 50, 100), ("failed", 0, 25, 50)]
    assert [(it.y, it.y_end) for it in latency.points if it.series == "p95"] == [(50, None), (0, 50), (50, None)]


@pytest.mark.parametrize(
    ("figures", "level"),
    [
        ({"completed": 980, "failed": 20, "latest_failed": 20}, "failing"),
        ({"completed": 20, "failed": 980}, "degraded"),
        ({"completed": 980, "failed": 20, "latest_failed": 1}, "healthy"),
        ({"failed": 1, "latest": 1, "latest_failed": 1}, "degraded"),
        ({"open": 6, "erring": 3}, "failing"),
        ({"open": 100, "erring": 3}, "healthy"),
        ({"open": 5, "hung": 5}, "degraded"),
    ],
)
def test_a_model_is_failing_by_its_latest_jobs(figures, level):
    usual = {"provider": "a", "model": "b", "completed": 0, "failed": 0, "latest": 20, "latest_failed": 0}
    assert ModelHealth(**usual | figures, hung_before=datetime.now(UTC)).level == level


@pytest.mark.parametrize(
    ("headers", "url"),
    [
        ({"host": "example.com"}, "/relay/console/jobs"),
        ({"host": "api:8700", "x-forwarded-host": "example.com"}, "/relay/console/jobs"),
        ({"host": "api:8700"}, "/console/jobs"),
    ],
)
def test_links_take_the_path_of_the_public_url_on_its_own_host(headers, url):
    scope = {"type": "http", "path": "/console", "query_string": b"", "headers": Headers(headers).raw}
    settings = Mock(public_url="https://example.com/relay", server=Mock(url=None))
    assert Site(settings, Request(scope)).url("jobs") == url


@pytest.mark.parametrize(
    ("document", "shown"),
    [
        ('{"seed":18446744073709551617,"x":1.10}', '{\n  "seed": 18446744073709551617,\n  "x": 1.10\n}'),
        (b"\xff not json", "\\xff not json"),
        ("[" * 5000 + "]" * 5000, "[" * 5000 + "]" * 5000),
        ("x" * 30_000, "x" * 20_000 + "… (cut short)"),
    ],
    ids=["numbers", "bytes", "deep", "long"],
)
def test_a_document_is_shown_as_it_was_written(document, shown):
    assert excerpt(document) == shown
