"""Bob tries every route on Alice's things. The routes come from the applications, so a new one must be entered here."""

import pytest
from aiohttp import web

from jobrelay.client import ApiError, calls
from tests.support.console import Person
from tests.support.endpoint import Endpoint
from tests.support.relay import MODEL
from tests.support.routes import recording_routers, routes_of
from tests.support.waiting import eventually

REQUEST = {"provider": "replicate", "model": MODEL}


AS_ALICE = {"params": {"tenant": "alice"}}


def api_tries(alice):
    """For each route: the status that Bob must get, and what he sends beside the path. A list is several tries."""
    filters = [{name: alice[name]} for name in ("provider_job_id", "source_id", "request_key")]
    return {
        "GET /openapi.json": 200,
        "POST /v1/jobs": [
            (400, {"json": REQUEST | {"input": {"image": {"$asset": alice[it]}}}}) for it in ("asset_id", "upload_id")
        ]
        + [(400, {"json": REQUEST | {"input": {}, "after": alice["job_id"]}})]
        + [(403, {"json": {"provider": "replicate", "provider_job_id": alice["provider_job_id"]}})]
        + [(201, {"json": REQUEST | {"input": {}, "source": {"id": alice["source_id"], "version": 2}}})],
        "GET /v1/jobs": [(200, {}), (403, AS_ALICE), *((200, {"params": it}) for it in filters)],
        "POST /v1/jobs/batch": [(200, {"json": {"jobs": [REQUEST | {"key": alice["request_key"], "input": {}}]}})],
        "GET /v1/groups/{group}": [(404, {}), (403, AS_ALICE)],
        "POST /v1/groups/{group}/close": [(404, {}), (403, AS_ALICE)],
        "POST /v1/groups/{group}/cancel": [(404, {}), (403, AS_ALICE)],
        "GET /v1/users/{user}/budget": [(404, {}), (403, AS_ALICE)],
        "PUT /v1/users/{user}/budget": [(200, {"json": {"amount": "0"}}), (403, {"json": {"amount": "0"}} | AS_ALICE)],
        "DELETE /v1/users/{user}/budget": [(200, {}), (403, AS_ALICE)],
        "GET /v1/usage": [(200, {"params": {"by": "user"}}), (403, AS_ALICE)],
        "GET /v1/export": [(200, {}), (403, AS_ALICE)],
        "GET /v1/jobs/{job_id}": 404,
        "GET /v1/jobs/{job_id}/events": [(404, {}), (404, {"headers": {"Accept": "text/event-stream"}})],
        "GET /v1/jobs/{job_id}/live": [(404, {}), (404, {"headers": {"Accept": "text/event-stream"}})],
        "DELETE /v1/jobs/{job_id}": 404,
        "POST /v1/jobs/{job_id}/resend-callback": 404,
        "POST /v1/jobs/{job_id}/cancel": 404,
        "POST /v1/jobs/{job_id}/poll": 404,
        "POST /v1/jobs/{job_id}/retry": 404,
        "GET /v1/sources/{source_id}/current": [(404, {}), (403, AS_ALICE)],
        "GET /v1/assets/{asset_id}": 404,
        "POST /v1/assets/{asset_id}/link": 404,
        "DELETE /v1/assets/{asset_id}/link": 404,
        "DELETE /v1/assets/{asset_id}": 404,
        "GET /v1/links/{token}/{name}": 404,
        "POST /v1/files": [(201, {"content": b"her bytes", "headers": {"Idempotency-Key": "upload"}})],
        "POST /v1/tokens": [(404, {"json": {"job_ids": [alice["job_id"]]}})],
        "GET /v1/reviews": [(200, {}), (403, AS_ALICE)],
        "GET /v1/reviews/preview": [(200, {}), (403, AS_ALICE)],
        "POST /v1/reviews/resolve": [
            (200, {"json": {"review_ids": [alice["review_id"]], "action": "dismiss", "reason": "mine"}})
        ],
        "GET /v1/reviews/{review_id}": 404,
        "POST /v1/reviews/{review_id}/resolve": [(404, {"json": {"action": "dismiss", "reason": "mine"}})],
        "GET /v1/providers": 403,
        "GET /v1/actions": 403,
        "POST /v1/providers/{provider}/pause": 403,
        "POST /v1/providers/{provider}/resume": 403,
        "GET /v1/providers/{provider}/webhook-url": [(200, {}), (403, AS_ALICE)],
        "GET /v1/unmatched-events": 403,
        "POST /v1/unmatched-events/retry": [(403, {"json": {"ids": [1]}})],
        "POST /v1/unmatched-events/discard": [(403, {"json": {"ids": [1]}})],
        "GET /v1/dead-letters": 403,
        "GET /v1/dead-letters/{letter_id}": [(403, {"path": {"letter_id": 1}})],
        "POST /v1/dead-letters/retry": [(403, {"json": {"ids": [1]}})],
        "POST /v1/dead-letters/discard": [(403, {"json": {"ids": [1]}})],
        "GET /v1/comparisons": [(200, {}), (403, AS_ALICE)],
        "POST /v1/erasures": [(403, {"json": {"tenant": "alice"}})],
        "POST /v1/callbacks/resend": [
            (200, {"params": {"since": "2020-01-01T00:00Z"}}),
            (403, {"params": {"since": "2020-01-01T00:00Z", "tenant": "alice"}}),
        ],
        "GET /v1/callback-secret": [(200, {}), (403, AS_ALICE)],
        "POST /v1/callback-secret/rotate": [(403, {"json": {"from_generation": 1}} | AS_ALICE)],
    }


def console_tries(alice):
    """Bob is logged in with his key, and his forms carry his token."""
    ids = ("job_id", "provider_job_id", "source_id", "request_key", "review_id", "asset_id", "upload_id")
    verbs = ("poll", "cancel", "resend-callback", "retry", "erase")
    owners = {"tenant": "alice", "user": alice["user"], "group": alice["group"]}
    now = {"as_of": "9000-01-01"}
    adoption = {"provider": "replicate", "provider_job_id": alice["provider_job_id"]}
    return {
        "GET /console": 200,
        "GET /console/": 303,
        "GET /console/static/{name}": [(200, {"path": {"name": "base.css"}})],
        "GET /console/login": 200,
        "GET /console/routes": 200,
        "POST /console/login": 403,
        "GET /console/enter": [(303, {"params": {"token": alice["token"]}})],
        "POST /console/logout": 303,
        "POST /console/providers/{name}/{verb}": [(403, {"path": {"name": "replicate", "verb": "pause"}})],
        "GET /console/jobs": [(200, {}), (403, AS_ALICE)],
        "GET /console/search": [(200, {"params": {"q": alice[name]}}) for name in ids],
        "GET /console/retry": [(200, {"params": {"job": alice["job_id"]}}), (403, {"params": now | owners})],
        "POST /console/retry": [(303, {"data": {"job": alice["job_id"]}})],
        "GET /console/jobs/{job_id}": 404,
        "GET /console/jobs/{job_id}/events": 404,
        "POST /console/jobs/{job_id}/{verb}": [(404, {"path": {"verb": verb}}) for verb in verbs],
        "GET /console/assets/{asset_id}": 404,
        "GET /console/reviews": 200,
        "GET /console/reviews/{review_id}": 404,
        "POST /console/reviews/{review_id}": [(404, {"data": {"action": "dismiss"}})],
        "GET /console/jobs/{job_id}/logs": 404,
        "GET /console/decide": [(200, {"params": now}), (403, {"params": now | owners})],
        "POST /console/decide": [(303, {"data": {"action": "dismiss", "review": alice["review_id"]}})],
        "GET /console/groups": 200,
        "POST /console/groups": [(403, {"data": owners | {"verb": "close"}})],
        "GET /console/spend": [(200, {"params": {"by": "user"}})],
        "POST /console/budget": [(403, {"data": owners | {"verb": "remove"}})],
        "GET /console/log": 403,
        "GET /console/dead-letters": 403,
        "POST /console/dead-letters": 403,
        "POST /console/unmatched/discard": 403,
        "GET /console/unmatched": 403,
        "POST /console/unmatched": [(403, {"data": adoption})],
    }


async def alices_things(relay, key, callback_url):
    client, http = relay.client_with(key), relay.http_with(key)
    source = {"id": "doc", "version": 1}
    fields = {"source": source, "metadata": {"note": "confidential"}, "callback_url": callback_url}
    fields |= {"user": "her-customer", "group": "her-group"}
    job = await relay.ended(await client.send(calls.create({"route": "paint", "input": {}, **fields}, None)))
    with pytest.raises(ApiError):
        await relay.submit(client=client, source=source)
    (review,), asset_id = await relay.reviews(), job.output_assets[0].asset_id
    upload = await http.post("/v1/files", content=b"her bytes", headers={"Idempotency-Key": "upload"})

    await http.put("/v1/users/her-customer/budget", json={"amount": "5"})

    async def is_at_rest():
        return not await relay.sql("SELECT FROM tasks UNION SELECT FROM usage_changes")

    await eventually(is_at_rest)
    return {
        "job_id": job.job_id,
        "provider_job_id": job.provider_job_id,
        "request_key": job.request_key,
        "source_id": source["id"],
        "review_id": review.review_id,
        "asset_id": asset_id,
        "upload_id": upload.json()["asset_id"],
        "token": f"{asset_id}.9999999999.{'0' * 32}",
        "name": "x.png",
        "user": job.user,
        "group": job.group,
        "provider": "replicate",
        "secret": (await http.get("/v1/callback-secret")).json()["secret"],
    }


async def alices_rows(relay):
    # A late webhook may still add to the count of duplicates.
    tables = ("jobs", "assets", "reviews", "callback_secrets", "budgets", "groups")
    queries = [f"SELECT to_jsonb(t) - 'duplicates' FROM {it} t WHERE tenant = 'alice' ORDER BY 1" for it in tables]
    return [await relay.sql(query) for query in queries]


async def sender(relay, key):
    user = await Person.log_in(relay, key)
    user.http.headers["Authorization"] = f"Bearer {key}"

    def send(method, path, options):
        if method == "POST" and path.startswith("/console"):
            options = options | {"data": options.get("data", {}) | {"csrf": user.csrf}}
        user.http.cookies.delete("jobrelay_notice")  # It would repeat on the next page what was sent to the last.
        return user.http.request(method, path, **options)

    return send


async def test_no_route_shows_or_changes_another_tenants_things(idle_relay):
    relay = idle_relay
    relay.configure({"callbacks.private_hosts": "127.0.0.1"})
    relay.use_file(f'routes.paint.targets = [{{provider = "replicate", model = "{MODEL}"}}]')
    with recording_routers() as routers:
        await relay.start()
    key = await relay.new_key("alice")

    async def take(request):
        return web.Response()

    async with Endpoint(take) as endpoint:
        alice = await alices_things(relay, key, endpoint.url)
    table, before = api_tries(alice) | console_tries(alice), await alices_rows(relay)
    # The facade answers in Replicate's words, so tests/facade/test_protocol.py tries its routes.
    routes = sorted(it for it in routes_of(routers) if not it[1].startswith("/replicate/"))
    assert {f"{method.replace('HEAD', 'GET')} {path}" for method, path in routes} == set(table)

    bobs_key = await relay.new_key("bob")
    private = [alice[it] for it in ("job_id", "provider_job_id", "review_id", "asset_id", "upload_id", "secret")]
    as_alice, as_bob = await sender(relay, key), await sender(relay, bobs_key)
    wrong, hidden = [], []
    for method, pattern in sorted(routes, key=lambda it: it[1].endswith("/logout")):
        cases = table[f"{method.replace('HEAD', 'GET')} {pattern}"]
        for status, case in cases if isinstance(cases, list) else [(cases, {})]:
            options = case | {"headers": {"Idempotency-Key": alice["request_key"]} | case.get("headers", {})}
            path = pattern.format_map(alice | options.pop("path", {}))
            answer = await as_bob(method, path, options)
            shown = [
                it
                for it in (*private, "confidential", "her-customer")
                if it in answer.text and it not in f"{path}{options}"
            ]
            if answer.status_code != status or shown:
                wrong.append(f"{method} {path} {case}: {answer.status_code}, showing {shown}")
            if status in (400, 404) and "{token}" not in pattern:
                hidden.append((method, path, options, status))
    assert not wrong, "\n".join(wrong)
    assert await alices_rows(relay) == before
    comparisons = [(await send("GET", "/v1/comparisons", {})).json()["items"][0] for send in (as_alice, as_bob)]
    assert [len(it["arms"]) for it in comparisons] == [1, 0]
    assert not any(key in str(row) for row in await relay.sql("SELECT * FROM api_keys"))

    # Each 400 and 404 was for Bob alone, and not for a mistake in this test. Her job is erased last.
    erasures = [it for it in hidden if it[1].endswith("/erase") or it[:2] == ("DELETE", f"/v1/jobs/{alice['job_id']}")]
    for method, path, options, status in sorted(hidden, key=lambda it: it in erasures):
        assert (await as_alice(method, path, options)).status_code != status, (method, path)
