"""Who gets into the console, and what they may see and do there."""

import re
import time

from jobrelay.console.app import PAGES
from jobrelay.ledger.keys import create_key, revoke_key
from jobrelay.operations.setup import open_database
from jobrelay.service.logins import Logins
from tests.support.console import ROUTE, Person, csrf_in, jobs_in, post_login, twins_in_review, words_of
from tests.support.relay import MODEL
from tests.support.waiting import eventually

SECRET = "alice's secret prompt"
NOW = {"as_of": "9000-01-01"}


async def test_sessions_links_and_forms(relay):
    other = await relay.start(["api"])
    async with open_database(relay.settings) as database:
        key_id, key = await create_key(database, "alice", "tenant")
    logins, http = Logins(relay.settings, None), relay.http_with()

    # Logging in
    sent_away = await http.get("/console/jobs?state=failed")
    assert sent_away.headers["location"] == "/console/login?next=%2Fconsole%2Fjobs%3Fstate%3Dfailed"
    wrong = await post_login(http, "jr_mistyped")
    assert (
        wrong.status_code == 401 and "unknown, revoked or expired" in words_of(wrong) and "mistyped" not in wrong.text
    )
    strangers_token = csrf_in(await relay.http_with().get("/console/login"))
    for csrf in ("", strangers_token, "é"):
        assert (await http.post("/console/login", data={"key": key, "csrf": csrf})).status_code == 403
    cookieless = await relay.http_with().post("/console/login", data={"key": key, "csrf": logins.form_token("")})
    assert cookieless.status_code == 403
    assert (await post_login(http, key, {"sec-fetch-site": "same-site"})).status_code == 403
    assert (await post_login(http, "k" * 300_000)).status_code == 413
    assert "jobrelay_session" not in http.cookies

    admitted = await post_login(http, key, next="/console/jobs?state=failed")
    cookie = admitted.headers["set-cookie"]
    assert admitted.headers["location"] == "/console/jobs?state=failed"
    assert all(part in cookie for part in ("HttpOnly", "SameSite=lax", "Path=/console")) and "Secure" not in cookie
    assert key not in cookie and key_id not in cookie
    assert "Secure" in (await post_login(relay.http_with(), key, {"x-forwarded-proto": "https"})).headers["set-cookie"]
    for elsewhere in ("//example.com", "https://example.com/console", "/console/..//example.com", "/console\\x", "/v1"):
        assert (await post_login(relay.http_with(), key, next=elsewhere)).headers["location"] == "/console"
    assert (await http.get("/v1/jobs")).status_code == 401
    policy = (await http.get("/console")).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy

    # A proxy's prefix
    for claimed, root in {"/ops/": "/ops/console", "//example.com": "/console", "/a/..": "/console"}.items():
        assert (await http.get("/console/", headers={"x-forwarded-prefix": claimed})).headers["location"] == root

    # Links
    async def enter(token):
        return await relay.http_with().get("/console/enter", params={"token": token})

    link = logins.link(key_id)
    assert "not valid" in words_of(await enter(link.replace(".", ".1", 1)))
    assert "expired" in words_of(await enter(logins.link(key_id, int(time.time()) - 1)))
    assert "jobrelay_session" in (await enter(link)).cookies
    assert "has been used" in words_of(await enter(link))

    # A session ends by logout, by age, and with its key, in every process.
    async def is_in(session):
        url, headers = f"{other.url}/console/jobs", {"cookie": f"jobrelay_session={session}"}
        return {200: True, 303: False}[(await relay.http.get(url, headers=headers)).status_code]

    leaver = await Person.log_in(relay, key)
    left, kept = leaver.http.cookies["jobrelay_session"], http.cookies["jobrelay_session"]
    assert await is_in(left)
    await leaver.post("/logout")
    assert not await is_in(left) and await is_in(kept)
    await relay.sql("UPDATE console_sessions SET expires_at = now()")
    assert not await is_in(kept)
    renewed = (await post_login(http, key)).cookies["jobrelay_session"]
    assert await is_in(renewed)
    async with open_database(relay.settings) as database:
        await revoke_key(database, key_id)
    assert not await is_in(renewed) and (await enter(logins.link(key_id, 2**33))).status_code == 401


async def test_every_route_keeps_to_the_keys_scope(idle_relay):
    relay = idle_relay
    relay.use_file(ROUTE)
    await relay.start()
    keys = {name: await relay.new_key(name) for name in ("alice", "bob")}
    client = relay.client_with(keys["alice"])
    done = await client.submit_to_route("paint/v1", {"prompt": SECRET}, source={"id": "alices-doc", "version": 1})
    owners = {"tenant": "alice", "user": "secret user", "group": "secret group"}
    failed = await relay.run({"status": "failed"}, client=client, user=owners["user"], group=owners["group"])
    done = await relay.ended(done)
    await eventually(lambda: relay.sql("SELECT FROM jobs WHERE shadow_of IS NOT NULL AND state = 'completed'"))
    review, _ = await twins_in_review(relay, client, MODEL, {"prompt": SECRET, "twin": True})
    asset_id, candidate = done.output_assets[0].asset_id, review.candidates[0].provider_job_id
    alice, bob = [await Person.log_in(relay, key) for key in keys.values()]
    subscriber = await Person.log_in(relay, await relay.new_key("feed", "subscriber"))
    stranger = relay.http_with()

    job, resolve = f"/jobs/{failed.job_id}", f"/reviews/{review.review_id}"
    verbs = ("retry", "erase", "cancel", "poll", "resend-callback")
    # By route: a path and fields that name Alice's things, and what Bob and a subscriber get.
    tries = {
        "GET ": [("", {}, 200, 200)],
        "GET /jobs": [
            ("/jobs", {}, 200, 200),
            ("/jobs", owners, 403, 200),
            ("/jobs", owners | {"tenant": ""}, 200, 200),
        ],
        "GET /search": [
            ("/search", {"q": text}, 200, 303)
            for text in (done.job_id, done.provider_job_id, "alices-doc", "twin-1", asset_id, review.review_id)
        ],
        "GET /retry": [("/retry", NOW, 200, 403), ("/retry", {"job": failed.job_id}, 200, 403)],
        "GET /jobs/{job_id}": [(f"/jobs/{done.job_id}", {}, 404, 200)],
        "GET /jobs/{job_id}/events": [(f"/jobs/{done.job_id}/events", {}, 404, 200)],
        "GET /jobs/{job_id}/logs": [(f"/jobs/{review.job_id}/logs", {}, 404, 200)],
        "GET /assets/{asset_id}": [(f"/assets/{asset_id}", {}, 404, 200)],
        "GET /reviews": [("/reviews", {}, 200, 200)],
        "GET /reviews/{review_id}": [(resolve, {}, 404, 200)],
        "GET /routes": [("/routes", {"route": "paint/v1"}, 200, 200)],
        "GET /decide": [("/decide", NOW, 200, 403), ("/decide", NOW | {"tenant": "alice"}, 403, 403)],
        "GET /groups": [("/groups", {}, 200, 200)],
        "GET /spend": [("/spend", {"by": by}, 200, 200) for by in ("model", "account", "user", "route", "tenant")],
        "GET /log": [("/log", {}, 403, 403)],
        "POST /decide": [("/decide", {"action": "fail", "review": review.review_id}, 303, 403)],
        "POST /groups": [("/groups", owners | {"verb": "cancel"}, 403, 403)],
        "POST /budget": [("/budget", owners | {"amount": "1"}, 403, 403)],
        "POST /dead-letters": [("/dead-letters", {"verb": "discard", "id": 1}, 403, 403)],
        "POST /unmatched/discard": [("/unmatched/discard", {"id": 1}, 403, 403)],
        "GET /dead-letters": [("/dead-letters", {}, 403, 403)],
        "GET /unmatched": [("/unmatched", {}, 403, 403)],
        "POST /unmatched": [("/unmatched", {"provider": "replicate", "provider_job_id": candidate}, 403, 403)],
        "POST /providers/{name}/{verb}": [("/providers/replicate/pause", {}, 403, 403)],
        "POST /retry": [("/retry", {"job": failed.job_id}, 303, 403)],
        "POST /jobs/{job_id}/{verb}": [(f"{job}/{verb}", {}, 404, 403) for verb in verbs],
        "POST /reviews/{review_id}": [(resolve, {"action": "fail"}, 404, 403)],
        "POST /logout": [("/logout", {}, 303, 303)],
    }
    assert set(tries) == {f"{method} {path}" for method, path, _ in PAGES}

    assert re.search("Completed 0 .* Failed 0 .* Open jobs 0 .* Reviews 0", await bob.reads(""))
    assert "Completed 0 Failed 0" in await bob.reads("/jobs") and "Completed 1 Failed 1" in await alice.reads("/jobs")
    for person in (alice, subscriber):
        assert "Providers" not in await person.reads("") and candidate not in await person.reads(resolve)
        assert "Only an operator sees a provider's payload" in await person.reads(f"/jobs/{done.job_id}/events")
    assert "Erase" in await alice.reads(job) and "Erase" not in await subscriber.reads(job)
    assert "Only an operator's key" in words_of(await alice.post(resolve, 403, candidate=candidate))
    assert done.job_id in jobs_in(await alice.get("/routes")) and "Completed Failed" not in await bob.reads("/routes")
    assert len(jobs_in(await subscriber.get("/jobs"))) == 4

    changes = "SELECT (SELECT count(*) FROM timeline), (SELECT count(paused_by) FROM rate_limits)"
    before = await relay.sql(changes)
    alices = (done.job_id, failed.job_id, review.job_id, review.review_id, asset_id, done.provider_job_id, "secret")
    for route, cases in tries.items():
        method = route.split()[0]
        for path, fields, bobs_status, subscribers_status in cases:
            assert (await stranger.request(method, f"/console{path}")).headers["location"].startswith("/console/login")
            if method == "POST":
                for csrf in ("", bob.csrf):
                    assert "out of date" in words_of(await alice.post(path, 403, **fields, csrf=csrf))
            await getattr(subscriber, method.lower())(path, subscribers_status, **fields)
            seen = (await getattr(bob, method.lower())(path, bobs_status, **fields)).text
            bob.http.cookies.delete("jobrelay_notice")  # It would repeat on the next page what Bob sent to this one.
            assert [it for it in alices if it in seen and it not in f"{path} {fields}"] == [], (route, path)
    assert await relay.sql(changes) == before
