"""Ready links, CORS and redirects to the store: over plain HTTP, and from a page in Chromium."""

import base64
import os
from pathlib import Path

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from jobrelay.client import calls
from jobrelay.net.links import steady_expiry
from jobrelay.operations.doctor.store import check_store
from tests.support.browser import find_chromium, open_browser
from tests.support.endpoint import Endpoint
from tests.support.facade import predict, when
from tests.support.shared import shared_installation
from tests.support.values import image, settings_with
from tests.support.waiting import eventually

ORIGINS = "https://App.example.com:443/,https://*.preview.example.com,http://localhost:*"
VIDEO = (Path(__file__).parents[1] / "console/clip.webm").read_bytes()


@pytest.fixture(scope="module")
def shared_relay(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    with shared_installation(cluster, folder, settings={"server.cors_origins": ORIGINS}) as relay:
        yield relay


async def with_links(relay, job):
    return await relay.client.send(calls.get(job.job_id, links=True))


@given(st.floats(0, 2e9), st.floats(0, 1e8), st.integers(1, 86_400))
def test_an_expiry_is_one_to_two_steps_away_and_holds_still_for_a_step(since, age, step):
    expiry = steady_expiry(since, since + age, step)
    assert step < expiry - (since + age) <= 2 * step
    assert steady_expiry(since, expiry - 2 * step, step) == steady_expiry(since, expiry - step - 1, step) == expiry


async def test_ready_links_need_no_key_stay_the_same_and_can_be_cached_and_revoked(tenant):
    job, anyone = await tenant.run({"shape": "nested", "files": 2}), tenant.http_with()
    ready = await with_links(tenant, job)
    links = [asset.url for asset in ready.output_assets]
    assert all(link in str(ready.output) for link in links) and "/v1/assets/" not in str(ready.output)
    assert [await anyone.get(link) for link in links][1].content == (
        await tenant.http.get(job.output_assets[1].url)
    ).content

    brief = await tenant.client.send(calls.link(job.output_assets[0].asset_id, 1))

    async def a_second_has_passed():
        answer = await anyone.get(brief.url)
        assert answer.is_error or answer.headers["cache-control"] in ("private, max-age=0", "private, max-age=1")
        return answer.is_error

    await eventually(a_second_has_passed)
    (listed,) = (await tenant.client.send(calls.jobs(links=True))).items
    stream = await tenant.http.get(f"/v1/jobs/{job.job_id}/live?links=true", headers={"Accept": "text/event-stream"})
    assert listed == ready and links[0] in stream.text

    first = await anyone.get(links[0])
    again = await anyone.get(links[0], headers={"If-None-Match": first.headers["etag"]})
    assert again.status_code == 304
    assert first.headers["cache-control"] == again.headers["cache-control"] == "private, max-age=300"
    assert first.headers["content-security-policy"].startswith("sandbox;")

    await tenant.http.delete(f"{job.output_assets[0].url}/link")
    renewed = [asset.url for asset in (await with_links(tenant, job)).output_assets]
    assert [(await anyone.get(it)).status_code for it in (links[0], renewed[0])] == [404, 200] and renewed[1] == links[
        1
    ]
    subscriber = tenant.http_with(await tenant.new_key(tenant.tenant, "subscriber"))
    assert (await subscriber.get(f"/v1/jobs/{job.job_id}?links=true")).json()["code"] == "key_read_only"
    await tenant.client.send(calls.erase_job(job.job_id))
    assert (await anyone.get(links[1], headers={"If-None-Match": "*"})).status_code == 404


async def test_an_output_that_is_stored_as_a_file_has_a_ready_link(tenant):
    text = "many words " * 30_000
    ready = await with_links(tenant, await tenant.run({"output": text}))
    assert ready.output is None and (await tenant.http_with().get(ready.output_url)).json() == text


async def test_only_named_origins_may_call_the_api_and_any_may_read_links_and_keyless_streams(tenant):
    prediction = await when(tenant.http, await predict(tenant.http))

    async def allowed(origin, url, method="GET"):
        asking = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": "authorization,prefer"}
        preflight = await tenant.http_with().options(url, headers={"Origin": origin} | asking)
        answer = await tenant.http.request(method, url, headers={"Origin": origin})
        assert "access-control-allow-credentials" not in {*preflight.headers, *answer.headers}
        assert preflight.is_success == ("access-control-allow-origin" in answer.headers)
        return answer.headers.get("access-control-allow-origin")

    for origin in ("https://app.example.com", "https://pr-7.preview.example.com", "http://localhost:3000"):
        # An error must be readable too, and so must a create, which bypasses the router.
        for url, method in [("/v1/jobs", "GET"), ("/v1/jobs/none", "DELETE"), ("/v1/jobs", "POST")]:
            assert await allowed(origin, url, method) == origin
        assert await allowed(origin, "/console/login") is None
    for origin in (
        "http://app.example.com",
        "https://app.example.com.example.net",
        "https://appxexample.com",
        "https://notpreview.example.com",
        "http://localhost.example.net:3000",
        "null",
    ):
        assert await allowed(origin, "/v1/jobs") is None
    for url in (prediction["output"][0], prediction["urls"]["stream"], "/v1/links/expired/a.png"):
        assert await allowed("https://anywhere.example.net", url) == "*"


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"server": {"cors_origins": ["app.example.com"]}}, "an origin such as"),
        ({"server": {"cors_origins": ["https://example.com/app"]}}, "an origin such as"),
        ({"storage": {"url": "file:///a", "public_url": "https://s3.example.com"}}, "s3://"),
        ({"storage": {"url": "s3://media", "public_url": "https://s3.example.com"}}, "region"),
    ],
)
def test_a_setting_that_could_never_work_is_refused(sections, cause):
    with pytest.raises(ValidationError, match=cause):
        settings_with(**sections)


async def test_large_files_that_cannot_run_are_left_to_a_store_that_browsers_can_reach(idle_relay, s3_server):
    relay, anyone = idle_relay, idle_relay.http_with()
    await relay.use_s3(s3_server)
    relay.configure({"storage.redirect_bytes_min": 100_000})
    await relay.start(["api"])

    async def link_to(content, name=None):
        asset = (await relay.http.post("/v1/files", content=content, params={"name": name} if name else {})).json()
        return asset["url"], (await relay.client.send(calls.link(asset["asset_id"]))).url.partition("?")[0]

    video = VIDEO + os.urandom(100_000)
    keyed, link = await link_to(video, "naïve (1) + 2.webm")
    marked = f"{link}?redirect=true"
    served = await anyone.get(marked)
    assert served.content == video

    # Browsers know the store under another name than jobrelay does.
    public_url = s3_server.endpoint.replace("127.0.0.1", "localhost")
    await relay.stop_all()
    relay.configure({"storage.public_url": public_url})
    await relay.start(["api"])
    assert (await relay.http.post(f"{keyed}/link")).json()["url"].endswith(".webm?redirect=true")
    redirect = await anyone.get(marked)
    assert redirect.status_code == 307 and redirect.headers["location"].startswith(public_url)
    # It is signed as of the full hour, so that it too stays the same and can be cached.
    assert redirect.next_request.url.params["X-Amz-Date"].endswith("0000Z")
    part = await anyone.get(redirect.headers["location"], headers={"Range": "bytes=5-9"})
    assert (part.status_code, part.content) == (206, video[5:10])
    for name in ("content-type", "content-disposition", "cache-control"):
        assert part.headers[name] == served.headers[name]

    small, page = await link_to(image("PNG")), await link_to(b"<svg onload='alert(1)'>" + b" " * 100_000)
    for answer in [
        await anyone.get(link),
        await anyone.head(marked),
        await anyone.get(marked, headers={"Origin": "https://app.example.com"}),
        await relay.http.get(marked),
        await relay.http.get(keyed),
        *[await anyone.get(f"{it}?redirect=true") for _, it in (small, page)],
    ]:
        assert answer.status_code == 200 and answer.headers["content-security-policy"].startswith("sandbox;")

    brief = (await relay.http.post(f"{keyed}/link", json={"expires_in_seconds": 1})).json()["url"]
    in_store = (await anyone.get(brief)).headers.get("location", brief)

    async def has_expired():
        return (await anyone.get(in_store)).is_client_error

    await eventually(has_expired)
    await relay.http.delete(f"{keyed}/link")
    assert (await anyone.get(marked)).status_code == 404

    assert [finding.status async for finding in check_store(relay.settings)] == ["ok"]
    relay.configure({"storage.public_url": relay.url})
    assert ["presigned URL" in finding.detail async for finding in check_store(relay.settings)] == [True]


FOLLOW = """async ([url, token]) => {
    const headers = {Authorization: `Bearer ${token}`, Accept: "text/event-stream", "Last-Event-ID": "0"};
    const reader = (await fetch(url, {headers})).body.pipeThrough(new TextDecoderStream()).getReader();
    for (let part; !(part = await reader.read()).done; ) document.body.append(part.value);
}"""
FETCH = """async ([url, token, method, bytes]) => {
    const headers = token ? {Authorization: `Bearer ${token}`} : {};
    const answer = await fetch(url, {method, headers, body: bytes && new Uint8Array(bytes)}).catch(() => null);
    return answer ? [answer.status, await answer.json().catch(() => answer.headers.get("etag"))] : "blocked";
}"""
SHOW = """([tag, url]) => new Promise((resolve, reject) => {
    const element = Object.assign(document.createElement(tag), {src: url, onerror: reject});
    element.onload = element.onloadeddata = () => resolve(element.naturalWidth ?? element.videoWidth);
})"""


async def test_a_page_on_another_origin_uploads_follows_a_job_and_shows_its_files(idle_relay, s3_server):
    relay, photo = idle_relay, image("PNG", 8)
    await relay.use_s3(s3_server)

    async def blank(request):
        return web.Response(text="<!doctype html><body></body>", content_type="text/html")

    async with Endpoint(blank) as site, open_browser(find_chromium()) as browser:
        large = {"storage.public_url": s3_server.endpoint, "storage.redirect_bytes_min": len(VIDEO)}
        relay.configure({"server.cors_origins": site.url} | large)
        await relay.start()
        files = {"image/png": photo, "video/webm": VIDEO}
        output = [f"data:{kind};base64,{base64.b64encode(data).decode()}" for kind, data in files.items()]
        job = await relay.held({"output": output}, user="ann")
        reader = (await relay.client.send(calls.token(user="ann"))).token
        uploader = (await relay.client.send(calls.token(upload={"bytes_max": 1000}))).token
        page, job_url, asked = await browser.new_page(), f"{relay.url}/v1/jobs/{job.job_id}", []
        page.on("request", lambda request: asked.append(request.url))
        await page.goto(site.url)

        status, upload = await page.evaluate(FETCH, [f"{relay.url}/v1/files", uploader, "POST", list(photo)])
        assert (status, await page.evaluate(SHOW, ["img", upload["url"]])) == (201, 8)
        status, problem = await page.evaluate(FETCH, [f"{job_url}/cancel", reader, "POST"])
        assert (status, problem["code"]) == (403, "token_not_allowed")

        await page.evaluate(f"it => void ({FOLLOW})(it)", [f"{job_url}/events", reader])
        await page.get_by_text('"state":"running"').wait_for()
        await relay.sim.finish(job.provider_job_id)
        await page.get_by_text("event: end").wait_for()
        _, ended = await page.evaluate(FETCH, [job_url, reader, "GET"])
        picture, video = ended["output"]
        assert await page.evaluate(SHOW, ["img", picture]) == 8
        assert await page.evaluate(SHOW, ["video", video]) > 0
        assert any(url.startswith(s3_server.endpoint) for url in asked)

        await page.goto(site.other_url)
        assert await page.evaluate(FETCH, [job_url, reader, "GET"]) == "blocked"
        assert await page.evaluate(FETCH, [video, None, "GET"]) == [200, f'"{ended["output_assets"][1]["sha256"]}"']

        # The picture is now in the browser's cache alone.
        await relay.stop_all()
        await page.goto(site.url)
        assert await page.evaluate(SHOW, ["img", picture]) == 8
