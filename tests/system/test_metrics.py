"""`/metrics`, from real processes: counters belong to a process, which the tests' inline nodes would share."""

import asyncio
import re

import pytest

from jobrelay.local.ports import free_port
from jobrelay.server.http import MetricsPage
from jobrelay.service.stats import Stats
from tests.deployment.test_workers import two_workers
from tests.support.metrics import ALERTS, DASHBOARD, Page, scrape
from tests.support.relay import MODEL, without

TOKEN = "a-token-for-the-scraper"


async def test_counts_add_up_across_processes_and_each_metric_that_is_queried_exists(idle_relay):
    relay = idle_relay
    relay.configure({"tenants.idle.budget.amount": 5, "timing.lease_seconds": None})
    # Three publishers, of which one leads, and no finalizer yet.
    front, back = await asyncio.gather(
        relay.spawn(["api", "receiver", "publisher"], command=two_workers()),
        relay.spawn(without("api", "receiver", "finalizer")),
    )
    http, acme = relay.http_with(), relay.client_with(await relay.new_key("acme-corp"))
    jobs = await relay.submit_many(6, client=acme)
    await relay.held(client=acme)
    await relay.post_webhook({"id": "x"}, headers={})
    await relay.post_webhook({"id": "x"}, "/webhooks/made-up")
    await http.request("PURGE", "/made-up")
    await relay.http.post("/v1/providers/replicate/pause")

    def is_waiting(page):
        return page.total("nearest_file_expiry_seconds") and page.total("account_stopped", status="paused")

    waiting = await asyncio.gather(*(scrape(http, node.url, is_waiting) for node in (front, back)))
    assert [(page.total("open_jobs"), page.total("jobs_ended_total")) for page in waiting] == [(7, 0), (7, 0)]

    copier = await relay.start(["finalizer"])
    await relay.all_ended(jobs)
    await relay.completions(6)
    pages = await asyncio.gather(
        *(
            scrape(http, node.url, lambda it: it.total("outbox_age_seconds") == 0 and it.total("open_jobs") == 1)
            for node in (front, back)
        )
    )

    def total(name, **labels):
        return sum(page.total(name, **labels) or 0 for page in pages)

    assert total("jobs_ended_total") == total("jobs_ended_total", provider="replicate", state="completed") == 6
    seconds = sum((job.finished_at - job.created_at).total_seconds() for job in await relay.all_ended(jobs))
    assert total("job_duration_seconds_sum") == pytest.approx(seconds) and total("job_duration_seconds_count") == 6
    assert total("tasks_total", kind="submit", outcome="create_accepted") == 7
    assert total("api_requests_total", method="POST", route="/v1/jobs", status="201") == 7
    assert total("api_requests_total", route="/v1/providers/{provider}/pause", status="200") == 1
    assert total("api_requests_total", method="(other)", route="(none)", status="404") == 1
    assert total("webhooks_total", provider="replicate", status="200") >= 6
    assert total("webhooks_total", status="401") == total("webhooks_total", provider="(unknown)") == 1
    assert (await scrape(http, copier.url)).total("tasks_total", kind="copy", outcome="files_copied") >= 6

    queried = set(re.findall(r"jobrelay_\w+", ALERTS.read_text() + DASHBOARD.read_text()))
    assert len(queried) > 15 and queried <= set().union(*(page.names for page in [*waiting, *pages]))
    for page in pages:
        assert not re.search(f"acme-corp|{MODEL}|made-up|job_0|key_0", page.text)


async def test_who_may_scrape_and_what_an_outage_hides(idle_relay, monkeypatch):
    relay, nowhere = idle_relay, f"127.0.0.1:{free_port()}"
    http = relay.http_with()
    await relay.start(["api"])
    for header in ("Forwarded", "X-Forwarded-For"):
        refused = await http.get("/metrics", headers={header: "10.0.0.1"})
        assert refused.status_code == 403 and "telemetry.metrics_token" in refused.json()["detail"]

    async def ask(page, address="127.0.0.1"):
        sent = asyncio.Queue()
        await page({"headers": [], "client": (address, 1)}, None, sent.put)
        return sent.get_nowait()["status"], sent.get_nowait()["body"].decode()

    # An address in a scope only: nothing connects to it.
    assert (await ask(MetricsPage(relay.settings, None), "1.2.3.4"))[0] == 403
    status, text = await ask(MetricsPage(relay.settings, None), "10.0.0.1")
    assert status == 200 and Page(text).total("server_up") is None

    reads, snapshot = [], Stats.snapshot
    monkeypatch.setattr(Stats, "snapshot", lambda self: reads.append(self) or snapshot(self))
    monkeypatch.setattr("jobrelay.server.http.FRESH_SECONDS", 3600)
    await asyncio.gather(*(scrape(http) for _ in range(20)))
    await scrape(http)
    assert len(reads) == 1
    monkeypatch.setattr("jobrelay.server.http.FRESH_SECONDS", 0)

    relay.configure({"telemetry.metrics_token": TOKEN})
    healthy = dict(relay.variables)

    async def cut_off(values):
        relay.variables = dict(healthy)
        relay.configure(values)
        return await relay.start(["api"])

    no_kafka, no_database = await asyncio.gather(
        cut_off({"kafka.bootstrap_servers": nowhere}), cut_off({"database.url": f"postgresql://u@{nowhere}/x"})
    )
    for wrong in (http, relay.http, relay.http_with(TOKEN + "x")):
        assert (await wrong.get(f"{no_kafka.url}/metrics")).status_code == 401
    scraper = relay.http_with(TOKEN)
    scraper.headers["X-Forwarded-For"] = "10.0.0.1"
    first, second = await asyncio.gather(
        *(scrape(scraper, node.url, lambda it: it.total("server_up") == 1) for node in (no_kafka, no_database))
    )
    assert (first.total("server_up", server="kafka"), first.total("consumer_lag_records")) == (0, None)
    assert (second.total("server_up", server="database"), second.total("open_jobs")) == (0, None)
    assert first.total("open_jobs") == second.total("consumer_lag_records") == 0
