"""What a browser's token can and cannot do."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack

import msgspec
import orjson
import pytest

from jobrelay.client import calls
from jobrelay.net.tokens import without_issued_secrets
from jobrelay.schemas.views import Job
from tests.support.console import post_login
from tests.support.facade import VERSION, read_events
from tests.support.relay import MODEL
from tests.support.routes import recording_routers, routes_of
from tests.support.values import image
from tests.support.waiting import eventually

PHOTO = {"bytes_max": 20_000, "content_types": ["image/png", "image/jpeg"]}
READS = {
    "GET /v1/jobs",
    "GET /v1/jobs/{job_id}",
    "GET /v1/jobs/{job_id}/events",
    "GET /v1/jobs/{job_id}/live",
    "GET /v1/assets/{asset_id}",
    "HEAD /v1/assets/{asset_id}",
}
KEYLESS = {"/openapi.json", "/v1/links/{token}/{name}", "/replicate/v1/streams/{token}"}


async def token_for(relay, client=None, **grant):
    return (await (client or relay.client).send(calls.token(**grant))).token


async def holder(relay, client=None, **grant):
    return relay.http_with(await token_for(relay, client, **grant))


def refusal(answer):
    return answer.status_code, answer.json().get("code")


async def listed(http, **filters):
    return [job["job_id"] for job in (await http.get("/v1/jobs", params=filters)).json()["items"]]


async def test_every_route_is_closed_to_tokens_unless_it_is_named_here(idle_relay):
    relay = idle_relay
    with recording_routers() as routers:
        await relay.start()
    job = await relay.run(user="ann", group="album")
    routes, anyone = routes_of(routers), relay.http_with()
    documented = (await anyone.get("/openapi.json")).json()["paths"]
    assert {(method.upper(), path) for path in documented for method in documented[path]} < routes
    assert {("POST", "/replicate/v1/predictions"), ("GET", "/console/jobs")} < routes
    names = dict.fromkeys(("job_id", "prediction_id"), job.job_id) | {"user": "ann", "group": "album"}
    names = defaultdict(lambda: "1", names, asset_id=job.output_assets[0].asset_id, version=VERSION)
    names |= dict.fromkeys(("since", "until"), job.created_at.isoformat())
    create = {"provider": "replicate", "model": MODEL, "input": {}}

    for grant, may in [
        ({"job_ids": [job.job_id]}, READS),
        ({"user": "ann"}, READS),
        ({"group": "album"}, READS | {"GET /v1/groups/{group}"}),
        ({"upload": {"bytes_max": 1000}, "user": "ann"}, {"POST /v1/files"}),
    ]:
        token, served = await token_for(relay, **grant), set()
        browser = relay.http_with(token)
        browser.cookies["jobrelay_session"] = token
        for method, pattern in routes:
            options = {"json": create, "headers": {"Idempotency-Key": "new"}} if method == "POST" else {}
            # Without its required parameters, a request would be refused before its token was looked at.
            parameters = documented.get(pattern, {}).get(method.lower(), {}).get("parameters", ())
            required = [it["name"] for it in parameters if it["in"] == "query" and it["required"]]
            options["params"] = {name: names[name] for name in required}
            answer = await browser.request(method, pattern.format_map(names), **options)
            if pattern in KEYLESS or pattern.startswith("/console"):
                without = await anyone.request(method, pattern.format_map(names), **options)
                assert answer.status_code == without.status_code, (method, pattern)
            elif answer.is_success:
                served.add(f"{method} {pattern}")
            else:
                assert answer.status_code == 403, (method, pattern, answer.text)
                assert method == "HEAD" or answer.json()["code"] == "token_not_allowed", (method, pattern)
        assert served == may
        assert (await post_login(anyone, token)).status_code == 401
        as_old_sdk = await anyone.get("/replicate/v1/predictions", headers={"Authorization": f"Token {token}"})
        assert as_old_sdk.status_code == 403
    assert await relay.sql("SELECT job_id FROM jobs") == [(job.job_id,)]


async def test_a_token_reads_only_its_own_jobs(tenant):
    owners = [("ann", "album"), ("ann", "other"), ("bob", "album"), (None, None)]
    jobs = await tenant.all_ended([await tenant.submit(user=user, group=group) for user, group in owners])
    stranger = tenant.client_with(await tenant.new_key(f"{tenant.tenant}-2"))
    foreign = await stranger.wait((await tenant.submit(client=stranger, user="ann", group="album")).job_id, 60)
    upload = (await tenant.http.post("/v1/files", params={"user": "ann"}, content=b"bytes")).json()
    operator, ids = tenant.client_with(await tenant.new_key(tenant.tenant, "operator")), [job.job_id for job in jobs]

    for grant, own in [
        ({"user": "ann"}, ids[:2]),
        ({"group": "album"}, [ids[0], ids[2]]),
        ({"job_ids": ids[2:]}, ids[2:]),
    ]:
        browser = await holder(tenant, operator, **grant)
        assert sorted(await listed(browser)) == sorted(own)
        for job in [*jobs, foreign]:
            path = f"/v1/jobs/{job.job_id}"
            for url in (path, f"{path}/events", f"{path}/live", job.output[0]):
                assert (await browser.get(url)).status_code == (200 if job.job_id in own else 404), (grant, url)
        assert (await browser.get(upload["url"])).status_code == 404

    ann, album = await holder(tenant, user="ann"), await holder(tenant, group="album")
    assert await listed(ann, user="ann", group="other", state="completed") == [ids[1]]
    assert await listed(ann, user="bob") == await listed(album, group="other") == []
    for name, value in [("provider", "replicate"), ("model", MODEL), ("request_key", "key-0"), ("shadows", "true")]:
        assert refusal(await ann.get("/v1/jobs", params={name: value})) == (403, "token_not_allowed")
    assert refusal(await album.get("/v1/jobs", params={"user": "bob"})) == (403, "token_not_allowed")
    assert (await ann.get("/v1/jobs", params={"tenant": foreign.tenant})).status_code == 403
    assert [(await album.get(f"/v1/groups/{name}")).status_code for name in ("album", "other")] == [200, 403]
    for maker in (tenant.http, tenant.http_with(await tenant.new_key(tenant.tenant, "operator"))):
        assert refusal(await maker.post("/v1/tokens", json={"job_ids": [foreign.job_id]})) == (404, "job_not_found")


async def test_a_token_is_shown_no_more_than_it_was_granted(idle_relay):
    relay = idle_relay
    price = "0.0173519"  # It has more decimals than a time, so no time can hold it.
    relay.use_file(f'providers.replicate.prices = {{ "{MODEL}" = {{ per_job = {price} }} }}')
    await relay.start()
    options = {"user": "ann@example.com", "group": "album", "metadata": {"note": "confidential"}}
    done, failed = await relay.run(**options), await relay.run({"status": "failed"}, **options)
    held = await relay.held({"tokens": ["One", " two"]}, **options)
    await relay.sim.step(held.provider_job_id)
    plain = await holder(relay, group="album")
    told = await holder(relay, group="album", show=["metadata", "cost", "model", "errors", "logs"])

    async def has_logs():
        return "Token 1" in (await told.get(f"/v1/jobs/{held.job_id}/live")).text

    async def everything(http, streamed):
        paths = [f"/v1/jobs/{job.job_id}{it}" for job in (done, failed, held) for it in ("", "/events", "/live")]
        answers = [await http.get(path) for path in (*paths, "/v1/jobs", "/v1/groups/album")]
        assert all(answer.is_success for answer in answers)
        return "".join(answer.text for answer in answers) + "".join(event.data for event in streamed)

    await eventually(has_logs)
    streamed = {plain: [], told: []}
    readers = [
        asyncio.create_task(read_events(http, f"/v1/jobs/{held.job_id}/{name}", into))
        for http, into in streamed.items()
        for name in ("live", "events")
    ]
    await eventually(lambda: all(any(event.event == "output" for event in into) for into in streamed.values()))
    assert (await plain.get(f"/v1/jobs/{held.job_id}/live")).json()["logs"] is None
    await relay.sim.finish(held.provider_job_id)
    await asyncio.gather(*readers)
    for http, into in streamed.items():
        await read_events(http, f"/v1/jobs/{done.job_id}/live", into)

    on_request = ["confidential", price, "predict_time", MODEL, '"replicate"', failed.error.message, "Token 1"]
    never = [done.provider_job_id, held.provider_job_id, done.request_key, done.output_assets[0].key, "ann@", "key_"]
    to_plain, to_told = [await everything(http, into) for http, into in streamed.items()]
    assert [it for it in on_request + never if it in to_plain] == []
    assert [it for it in on_request + never if it in to_told] == on_request

    seen = msgspec.json.decode((await plain.get(f"/v1/jobs/{done.job_id}")).content, type=Job)
    assert seen.output == orjson.loads(streamed[plain][-1].data)["output"] == [seen.output_assets[0].url]
    assert (await relay.http_with().get(seen.output[0])).content.startswith(b"\x89PNG")
    assert (await plain.get(f"/v1/jobs/{failed.job_id}")).json()["error"]["code"] == "provider_failed"
    assert [event["state"] for event in (await plain.get(f"/v1/jobs/{done.job_id}/events")).json()["events"]] == [
        state for state, _ in await relay.states(done)
    ]


async def test_a_token_ends_with_its_time_or_its_key_and_so_do_its_streams(tenant):
    job = await tenant.held(group="album")
    path = f"/v1/jobs/{job.job_id}"

    async def until_it_ends(browser, end):
        """What a stream or a wait gets depends on whether it began in time, but it never outlasts the token."""
        streams = [browser.get(f"{path}/{it}", headers={"Accept": "text/event-stream"}) for it in ("live", "events")]
        waits = [browser.get(it, headers={"Prefer": "wait=300"}) for it in (path, "/v1/groups/album")]
        *answers, _ = await asyncio.gather(*streams, *waits, end)
        assert not any("event: end" in answer.text for answer in answers[:2])
        return {refusal(answer) for answer in (*answers[2:], await browser.get(path))}

    async def revoke(browser):
        async with browser.stream("GET", f"{path}/live", headers={"Accept": "text/event-stream"}) as stream:
            assert stream.status_code == 200
            await tenant.sql("UPDATE api_keys SET revoked_at = now() WHERE tenant = %s", tenant.tenant)
            await stream.aread()

    lasting, brief = await holder(tenant, group="album"), await holder(tenant, group="album", expires_in_seconds=1)
    assert await until_it_ends(brief, asyncio.sleep(0)) == {(401, "token_expired")}
    assert await until_it_ends(lasting, revoke(lasting)) == {(401, "key_invalid")}


async def test_browsers_that_fill_their_share_can_read_the_refusal_and_leave_room_for_the_backend(idle_relay):
    relay, origin = idle_relay, "https://app.example.com"
    relay.configure({"limits.requests_max": 20, "server.cors_origins": origin})
    await relay.start(["api"])
    job = await relay.submit(user="ann")
    browser, headers = await holder(relay, user="ann"), {"Accept": "text/event-stream", "Origin": origin}
    async with AsyncExitStack() as held:
        streams = [browser.stream("GET", f"/v1/jobs/{job.job_id}/events", headers=headers) for _ in range(20)]
        *_, last = [await held.enter_async_context(stream) for stream in streams]
        assert (last.status_code, last.headers["access-control-allow-origin"]) == (503, origin)
        assert (await relay.http.get(f"/v1/jobs/{job.job_id}")).status_code == 200


async def test_an_upload_token_stores_one_file_within_its_bounds(tenant):
    png, jpeg = image("PNG"), image("JPEG")
    browser = await holder(tenant, upload=PHOTO, user="ann")

    async def unannounced():
        yield image("PNG", 128)

    for options, expected in [
        ({"content": image("PNG", 128)}, (413, "file_too_large")),
        ({"content": unannounced()}, (413, "file_too_large")),
        ({"content": b"<svg onload='alert(1)'/>", "headers": {"Content-Type": "image/png"}}, (422, "file_refused")),
        ({"content": png, "params": {"user": "bob"}}, (403, "token_not_allowed")),
    ]:
        assert refusal(await browser.post("/v1/files", **options)) == expected

    sent = [png, jpeg] * 3
    answers = await asyncio.gather(
        *(browser.post("/v1/files", content=it, headers={"Idempotency-Key": f"k{n}"}) for n, it in enumerate(sent))
    )
    assert sorted(answer.status_code for answer in answers) == [200, 200, 201, 409, 409, 409]
    (kept, asset), *_ = ((it, answer.json()) for it, answer in zip(sent, answers, strict=True) if answer.is_success)
    assert (asset["key"], (await tenant.http_with().get(asset["url"])).content) == ("", kept)
    assert {answer.json()["code"] for answer in answers if answer.is_error} == {"token_spent"}

    erased = await tenant.http.post("/v1/erasures", json={"tenant": tenant.tenant, "user": "ann"})
    assert erased.json()["files_erased"] == 1
    assert refusal(await browser.post("/v1/files", content=kept)) == (409, "token_spent")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "exactly one"),
        ({"user": "ann", "group": "album"}, "exactly one"),
        ({"upload": PHOTO, "group": "album"}, "exactly one"),
        ({"upload": PHOTO, "show": ["cost"]}, "`show`"),
        ({"job_ids": []}, "job_ids"),
        ({"user": ""}, "user"),
        ({"upload": {}}, "bytes_max"),
        ({"upload": PHOTO | {"content_types": ["png"]}}, "content_types"),
        ({"user": "ann", "expires_in_seconds": 86_401}, "expires_in_seconds"),
        ({"user": "ann", "show": ["input"]}, "show"),
    ],
)
async def test_a_bad_request_for_a_token_is_told_its_mistake(tenant, body, cause):
    answer = await tenant.http.post("/v1/tokens", json=body)
    assert refusal(answer) == (400, "invalid_request") and cause in answer.json()["detail"]


async def test_a_changed_token_is_refused_and_a_logged_one_is_masked(tenant):
    ann, bob = await token_for(tenant, user="ann"), await token_for(tenant, user="bob")
    for changed in (f"{bob.partition('.')[0]}.{ann.partition('.')[2]}", ann[:-1], "jrt_", "jrt_é.é"):
        answer = await tenant.http.get("/v1/jobs", headers={"Authorization": f"Bearer {changed}".encode()})
        assert refusal(answer) == (401, "token_invalid")
    assert without_issued_secrets(f"sent {ann} twice") == "sent jrt_*** twice"
