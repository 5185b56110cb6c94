"""After a run with the demo's faults, every place that others can read is searched for every secret."""

import re
from urllib.parse import urlsplit

from aiohttp import web

from jobrelay.cli.demo_run import FAULTS
from jobrelay.client import calls
from jobrelay.kafka.topics import COMPLETIONS, EVENTS, MARKERS, TRANSITIONS
from jobrelay.sim.faults import HANG_UP
from tests.support.endpoint import Endpoint
from tests.support.metrics import scrape
from tests.support.relay import MODEL
from tests.support.values import image
from tests.support.waiting import eventually

METRICS_TOKEN, COLLECTOR_KEY = "a-token-for-the-scraper", "a-key-for-the-collector"
# Of a webhook URL or a signed link, whichever job or asset it names.
SIGNATURE = re.compile(r"(?:job|ast)_\w{26}\.\d+\.[0-9a-f]{32}")


async def take(request):
    return web.Response(status=500 if request.path == "/broken" else 200)


async def run_jobs(relay, endpoint):
    """Returns the ended jobs, and a link to an output."""
    upload = (await relay.http.post("/v1/files", content=image("PNG"))).json()
    relay.sim.faults.update({"fail_next": {"create": [500, HANG_UP]}})
    jobs = [await relay.submit()]
    review = await relay.review("no_proof")
    await relay.resolve(review, "resend")
    relay.sim.faults.update(FAULTS | {"slow_seconds": 0.3, "late_seconds": 0.3})
    async with relay.later_jobs():
        for number, script in enumerate([{}, {"status": "failed"}, {"files": 3, "shape": "nested"}] * 10):
            job_input = {"prompt": f"lighthouse {number}", "image": {"$asset": upload["asset_id"]}, "sim": script}
            callback_url = f"{endpoint.url}/{'done' if number else 'broken'}"
            jobs.append(
                await relay.client.submit("replicate", MODEL, job_input, key=f"{number}", callback_url=callback_url)
            )
        jobs = await relay.all_ended(jobs)
    await relay.completions(len(jobs))
    asset = next(asset for job in jobs for asset in job.output_assets)
    return jobs, (await relay.client.send(calls.link(asset.asset_id))).url


async def refusals(relay, link, webhook_url):
    """The mistakes that put a secret where it does not belong."""
    stranger, forged = relay.http_with(), webhook_url[:-1] + ("1" if webhook_url.endswith("0") else "0")
    answers = [
        await relay.http_with(relay.sim.api_key).get("/v1/jobs"),
        await relay.http_with(METRICS_TOKEN).get("/v1/jobs"),
        await relay.http.get("/metrics"),
        await relay.http.get(f"/v1/jobs/{relay.api_key}"),
        await relay.http.post("/v1/jobs", content=f'{{"provider": {relay.api_key}'),
        await stranger.post(link),
        await stranger.get(link.rpartition("/")[0]),
        await stranger.get(f"{link}/more"),
        await stranger.get(webhook_url),
        await stranger.post(webhook_url.replace("/webhooks/", "/webhook/")),
        await stranger.post(webhook_url.replace("/replicate/", "/")),
        await relay.post_webhook({"id": "x"}, webhook_url, headers={}),
        await relay.post_webhook({"id": "x"}, forged),
        await relay.post_webhook(f"not JSON: {webhook_url} {link}".encode(), webhook_url),
    ]
    await relay.http.delete(f"/v1/assets/{SIGNATURE.search(link)[0].partition('.')[0]}/link")
    answers.append(await stranger.get(link))
    assert all(400 <= answer.status_code < 500 for answer in answers)
    return "\n".join(answer.text for answer in answers)


async def test_no_key_token_or_signed_link_leaves_and_providers_links_stay_on_their_topic(idle_relay):
    relay, sim = idle_relay, idle_relay.sim
    async with Endpoint(take) as endpoint, Endpoint(take) as collector:
        relay.configure(
            {
                "log_level": "debug",
                "telemetry.log_format": "json",
                "telemetry.metrics_token": METRICS_TOKEN,
                "telemetry.otlp_endpoint": collector.url,
                "telemetry.otlp_headers.authorization": f"Bearer {COLLECTOR_KEY}",
                "callbacks.private_hosts": "127.0.0.1",
                "timing.poll_first_with_webhooks_seconds": 0.5,
            }
        )
        node = await relay.spawn()
        jobs, link = await run_jobs(relay, endpoint)
        given = [(it.webhook, it.input.get("image", "")) for it in sim.predictions.values()]
        given.sort(key=lambda it: bool(it[1]))  # A job that was added to prove a create absent has no image.
        assert SIGNATURE.search(given[-1][0]) and SIGNATURE.search(given[-1][1]) and SIGNATURE.search(link)
        places = {"error bodies": await refusals(relay, link, given[-1][0])}
        places["metrics"] = (await scrape(relay.http_with(METRICS_TOKEN))).text
        places["timelines"] = str([await relay.timeline(job) for job in jobs] + await relay.reviews(resolved=True))
        callback_secret = (await relay.client.send(calls.callback_secret())).secret
        await eventually(lambda: len(endpoint.requests) >= 30 and collector.requests)
        assert await node.terminate() == 0
    places |= {"log": node.log.read_text(), "callbacks": str(endpoint.requests)}
    places["traces"] = str([body for _, _, body in collector.requests])
    for stream in (EVENTS, TRANSITIONS, COMPLETIONS, MARKERS):
        places[stream] = str([(it.key(), it.headers(), it.value()) for it in await relay.records(stream)])

    # The search would mean nothing in a place that is empty.
    for name in ("log", "callbacks", "traces", "timelines", EVENTS, TRANSITIONS, COMPLETIONS):
        assert any(job.job_id in places[name] for job in jobs), name
    assert all(f'"job_id": "{job.job_id}"' in places["log"] for job in jobs)
    secrets = [relay.api_key, sim.api_key, METRICS_TOKEN, COLLECTOR_KEY, relay.settings.secret_key.get_secret_value()]
    secrets += [it.removeprefix("whsec_") for it in (sim.webhook_secret, callback_secret)]
    secrets += filter(None, [urlsplit(relay.database_url).password])
    leaks = {name: [it for it in secrets if it in text] + SIGNATURE.findall(text) for name, text in places.items()}
    assert {name: found for name, found in leaks.items() if found} == {}

    files = [sim.file_url(it, 0) for it in sim.predictions.values()]
    assert [name for name, text in places.items() if any(url in text for url in files)] == [EVENTS]
