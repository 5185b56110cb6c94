"""What the SDKs' usual flows do not reach: refusals, keys, links, adoption, pages and other tenants."""

import asyncio
import logging
import re
from contextvars import ContextVar

from fastapi.routing import iter_route_contexts

from jobrelay.api.facade import catalog, creating, files, predictions, streams
from jobrelay.ledger.database import Database, Transaction
from jobrelay.schemas.errors import Unavailable
from jobrelay.server.http import Router
from jobrelay.service.jobs import Jobs
from jobrelay.service.submission import Submission
from tests.support.facade import ROOT, VERSION, predict, provider_id, read_events, when
from tests.support.relay import MODEL
from tests.support.waiting import each_at_once, eventually

CREATE = f"{ROOT}/models/{MODEL}/predictions"
WAIT = {"Prefer": "wait"}
SHADOWED = """
[routes."acme/shadowed"]
targets = [{ provider = "replicate", model = "acme/painter" }]
shadow = { provider = "replicate", model = "acme/other", share = 1, jobs_per_day_max = 10 }
shadow_safe = true
"""


async def bad_requests_are_refused_by_name(relay):
    good, bills = {"input": {"prompt": "refused"}}, relay.sim.jobs.values
    form = {"content": ("a.txt", b"a")}
    for path, options, status, cause in [
        (CREATE, {"json": {}}, 422, "input"),
        (CREATE, {"json": {"input": "ast_"}}, 422, "object"),
        (CREATE, {"content": b"{"}, 422, "JSON"),
        (CREATE, {"json": good | {"webhook": "nowhere"}}, 422, "webhook"),
        (CREATE, {"json": good | {"webhook_events_filter": ["all"]}}, 422, "webhook_events_filter"),
        (CREATE, {"json": good, "headers": {"Cancel-After": "4s"}}, 422, "Cancel-After"),
        (CREATE, {"json": good, "headers": {"Authorization": "Token wrong"}}, 401, "unknown"),
        (f"{ROOT}/predictions", {"json": good}, 422, "version"),
        (f"{ROOT}/predictions", {"json": good | {"version": "a\x00"}}, 422, "model"),
        (f"{ROOT}/predictions", {"json": good | {"version": "latest"}}, 422, "owner/name"),
        (f"{ROOT}/models/{MODEL}/versions/{VERSION}/trainings", {"json": good}, 422, "destination"),
        (f"{ROOT}/files", {"content": b"bytes"}, 415, "multipart"),
        (
            f"{ROOT}/files",
            {"content": b"x", "headers": {"Content-Type": "multipart/form-data; boundary=b"}},
            422,
            "form",
        ),
        (f"{ROOT}/files", {"files": {"other": form["content"]}}, 422, "content"),
        (f"{ROOT}/files", {"files": form, "data": {"metadata": "[]"}}, 422, "metadata"),
        (f"{ROOT}/files", {"files": {"content": ("a", bytes(1001))}}, 413, "facade.file_bytes_max"),
        (f"{ROOT}/files", {"files": {"content": ("a", bytes(100_000))}}, 413, "facade.file_bytes_max"),
        (f"{ROOT}/collections", {}, 404, "docs/facade.md"),
    ]:
        answer = await relay.http.post(path, **options)
        assert (answer.status_code, answer.json()["status"]) == (status, status), answer.text
        assert cause in answer.json()["detail"], answer.text
    assert (await relay.http.get(f"{ROOT}/predictions?created_after=0001-01-01")).status_code == 422
    assert not any(job.input.get("prompt") == "refused" for job in bills())


async def a_key_pays_once_and_no_key_pays_each_time(relay):
    keyed = {"Idempotency-Key": "once", "Authorization": f"Token {relay.api_key}"}
    for headers, jobs in ((keyed, 1), ({}, 3)):
        job_input = {"prompt": f"for {jobs}", "seed": 2**70}
        made = [await predict(relay.http, headers=headers, input=job_input) for _ in range(3)]
        ended = [await when(relay.http, prediction) for prediction in made]
        assert len({it["id"] for it in ended}) == jobs and ended[0]["input"] == job_input | {"sim": {}}
        assert sum(job.input == ended[0]["input"] for job in relay.sim.jobs.values()) == jobs
    conflict = await relay.http.post(CREATE, json={"input": {}}, headers=keyed)
    assert (conflict.status_code, conflict.headers["x-should-retry"]) == (409, "false")


async def a_wait_runs_out_as_starting_and_our_failures_are_failed(relay):
    prediction = await predict(relay.http, {"hold": True}, headers={"Cancel-After": "0h0m5s"})
    waited = await predict(relay.http, {"hold": True}, headers={"Prefer": "wait=2"})
    assert (waited["status"], waited["output"]) == ("starting", None) and prediction["deadline"]
    overdue, events = await when(relay.http, prediction), []
    assert overdue["status"] == "failed" and overdue["error"].startswith("deadline_exceeded: ")
    await read_events(relay.http, overdue["urls"]["stream"], events)
    assert [event.event for event in events] == ["error", "done"] and events[0].json() == {"detail": overdue["error"]}
    lost = await predict(relay.http, {"output": [f"{relay.sim.url}/files/gone/out-0.png"]}, headers=WAIT)
    assert lost["status"] == "failed" and lost["error"].startswith("output_expired: ")
    assert (await predict(relay.http, {"status": "aborted"}, headers=WAIT))["status"] == "failed"


async def links_open_one_file_until_revoked_or_erased(relay):
    """Returns the parts of them that authorize."""
    prediction, anyone, events = await predict(relay.http, {"files": 2}, headers=WAIT), relay.http_with(), []
    (first, second), stream = prediction["output"], prediction["urls"]["stream"]
    answers = [await http.get(first) for http in (anyone, relay.http, relay.http_with("any key"))]
    assert {(it.status_code, len(it.content)) for it in answers} == {(200, 65536)}
    await read_events(anyone, stream, events)
    assert [event.data for event in events] == [first, second, "{}"]

    # As an input, the link is swapped for one that expires.
    chained = await predict(relay.http, input={"images": [{"url": first}]}, headers=WAIT)
    sent = relay.sim.jobs[await provider_id(relay, chained)].input["images"][0]["url"]
    assert sent != first and (await anyone.get(sent)).content == answers[0].content

    asset_id, other_id = (re.search(r"ast_\w+", link)[0] for link in (first, second))
    assert (await anyone.get(first.replace(asset_id, other_id))).status_code == 404
    await relay.http.delete(f"/v1/assets/{asset_id}/link")
    assert [(await anyone.get(url)).status_code for url in (first, second, stream)] == [404, 200, 410]
    assert (await anyone.get((await when(relay.http, prediction))["output"][0])).status_code == 200
    await relay.http.delete(f"/v1/jobs/{prediction['id']}")
    erased = await when(relay.http, prediction)
    assert [erased[it] for it in ("status", "data_removed", "input", "output")] == ["succeeded", True, None, None]
    assert (await anyone.get(second)).status_code == 404
    return [re.search(r"\.([0-9a-f]{32})", url)[1] for url in (first, second, stream)]


async def a_big_output_comes_whole_with_our_links(relay):
    source = await relay.foreign_prediction()
    await eventually(lambda: relay.sim.jobs[source].ended)
    output = {"text": "word " * 60_000, "image": f"{relay.sim.url}/files/{source}/out-0.png"}
    whole = (await predict(relay.http, {"output": output}, headers=WAIT))["output"]
    assert whole["text"] == output["text"] and (await relay.http_with().get(whole["image"])).status_code == 200


async def an_id_from_before_the_move_keeps_answering(relay):
    done, held = await relay.foreign_prediction(), await relay.foreign_prediction({"hold": True})
    at_replicate = relay.http_with(relay.sim.api_key)
    body = {"input": {}, "destination": "acme/tuned"}
    trained = await at_replicate.post(f"{relay.sim.base_url}/models/{MODEL}/versions/{VERSION}/trainings", json=body)
    await eventually(lambda: relay.sim.jobs[done].ended)
    stranger = relay.http_with(await relay.new_key("stranger", role="operator"))
    assert (await stranger.get(f"{ROOT}/predictions/{done}")).status_code == 404
    assert (await relay.http.get(f"{ROOT}/predictions/unheardof")).status_code == 404

    reads = [it.json() for it in await asyncio.gather(*(relay.http.get(f"{ROOT}/predictions/{done}") for _ in "abc"))]
    assert {it["id"] for it in reads} == {done} and reads[0]["urls"]["get"].endswith(done)
    assert "/v1/links/" in (await when(relay.http, reads[0]))["output"][0]
    canceled = (await relay.http.post(f"{ROOT}/predictions/{held}/cancel")).json()
    assert (await when(relay.http, canceled))["status"] == relay.sim.jobs[held].status == "canceled"
    training = await when(relay.http, (await relay.http.get(f"{ROOT}/trainings/{trained.json()['id']}")).json())
    assert (training["id"], training["status"]) == (trained.json()["id"], "succeeded")
    listed = [it["id"] for it in (await relay.http.get(f"{ROOT}/predictions")).json()["results"]]
    assert listed.count(done) == listed.count(held) == 1


async def shadows_never_show(relay):
    http = relay.http_with(await relay.new_key("shadowed"))
    prediction = await predict(http, model="acme/shadowed")
    ((shadow_id,),) = await relay.sql("SELECT job_id FROM jobs WHERE shadow_of = %s", prediction["id"])
    for known_as in (shadow_id, await provider_id(relay, {"id": shadow_id})):
        assert (await http.get(f"{ROOT}/predictions/{known_as}")).status_code == 404
    listed = (await http.get(f"{ROOT}/predictions")).json()["results"]
    assert [(it["id"], it["model"]) for it in listed] == [(prediction["id"], "acme/shadowed")]


async def no_route_shows_another_tenants_things(relay):
    alice, bob = [relay.http_with(await relay.new_key(name)) for name in ("alice", "bob")]
    hers = await predict(alice, headers=WAIT | {"Idempotency-Key": "hers"}, input={"note": "confidential"})
    file = (await alice.post(f"{ROOT}/files", files={"content": ("confidential", b"bytes")})).json()
    secret = (await alice.get(f"{ROOT}/webhooks/default/secret")).json()["key"]
    private = [hers["id"], await provider_id(relay, hers), file["id"], secret, "confidential"]
    named = {"owner": "acme", "name": "painter", "version": VERSION, "file_id": file["id"]}
    named["token"] = f"{hers['id']}.0.{'0' * 32}"
    routers = [it.router for it in (creating, predictions, streams, files, catalog)]
    routes = [route for router in routers for route in iter_route_contexts(router.routes)]
    assert len(routes) == 20
    for route in routes:
        (method,), pattern = route.methods, route.path_format
        expected = 404 if re.search("_id}|{token}", pattern) else 422 if method == "POST" else 200
        for known_as, url in zip(private[:2], (file["urls"]["get"], hers["output"][0]), strict=True):
            path = pattern.format_map(named | {"prediction_id": known_as})
            body = {"input": {"image": url}, "version": VERSION, "destination": "acme/tuned"}
            sent = {"files": {"other": b""}} if path.endswith("/files") else {"json": body}
            answer = await bob.request(method, path, headers={"Idempotency-Key": "hers"}, **sent)
            assert answer.status_code == expected, (method, path, answer.text)
            assert not [it for it in private if it in answer.text and it not in path + url], (method, path)
    assert [(await alice.get(it["urls"]["get"])).json() for it in (hers, file)] == [hers, file]

    reader = relay.http_with(await relay.new_key("alice", role="subscriber"))
    assert (await reader.get(f"{ROOT}/webhooks/default/secret")).status_code == 403
    assert (await reader.post(hers["urls"]["cancel"])).status_code == 403


async def test_the_facade_keeps_replicates_contract_and_our_promises(idle_relay, caplog):
    relay = idle_relay
    caplog.set_level(logging.DEBUG, "jobrelay")
    relay.use_file(SHADOWED)
    relay.configure({"providers.replicate.adopt_into": "default", "facade.file_bytes_max": 1000})
    relay.configure({"timing.poll_first_with_webhooks_seconds": 1})
    await relay.start()
    signatures, *_ = await asyncio.gather(
        links_open_one_file_until_revoked_or_erased(relay),
        bad_requests_are_refused_by_name(relay),
        a_key_pays_once_and_no_key_pays_each_time(relay),
        a_wait_runs_out_as_starting_and_our_failures_are_failed(relay),
        a_big_output_comes_whole_with_our_links(relay),
        an_id_from_before_the_move_keeps_answering(relay),
        shadows_never_show(relay),
        no_route_shows_another_tenants_things(relay),
    )
    topics = [await relay.records(stream) for stream in ("provider-events", "transitions", "completions")]
    kept = [record.value().decode() for records in topics for record in records]
    kept += [record.getMessage() for record in caplog.records if record.name.startswith("jobrelay")]
    assert all(topics) and not [it for it in signatures if it in "".join(kept)]

    await relay.stop_all()
    relay.configure({"facade.link_seconds": 1})
    await relay.start(["api"])
    listed = (await relay.http.get(f"{ROOT}/predictions")).json()["results"]
    link = next(it["output"][0] for it in listed if it["status"] == "succeeded" and isinstance(it["output"], list))

    async def has_expired():
        return (await relay.http.get(link)).status_code == 410

    await eventually(has_expired)


async def test_pages_cost_the_same_queries_and_an_outage_makes_no_sdk_pay_twice(idle_relay, monkeypatch):
    relay, asked = idle_relay, []
    await relay.start(["api"])
    made = await each_at_once(lambda _: predict(relay.http), range(102), 20)
    made.append(await predict(relay.http))
    # The process has work of its own, so a query counts only within a request.
    in_request, route = ContextVar("in_request", default=False), Router.__call__
    monkeypatch.setattr(Router, "__call__", lambda *it: in_request.set(True) and route(*it))
    for kind in (Database, Transaction):

        def rows(self, name, /, *, real=kind.rows, **values):
            if in_request.get() and name not in ("live_key", "commit"):
                asked.append(name)
            return real(self, name, **values)

        monkeypatch.setattr(kind, "rows", rows)

    async def read_page(url, **options):
        asked.clear()
        return (await relay.http.get(url, **options)).json(), asked.copy()

    first, first_queries = await read_page(f"{ROOT}/predictions", headers={"Host": "localhost"})
    assert first["next"].startswith(f"{relay.url}{ROOT}/predictions?")
    second, second_queries = await read_page(first["next"])
    assert (len(first["results"]), second["next"]) == (100, None)
    assert first_queries == second_queries == ["list_predictions", "load_jobs", "inputs_and_starts"]
    assert [it["id"] for it in first["results"] + second["results"]] == sorted((it["id"] for it in made), reverse=True)
    newer, _ = await read_page(f"{ROOT}/predictions", params={"created_after": made[-1]["created_at"]})
    older, _ = await read_page(f"{ROOT}/predictions", params={"created_before": made[-1]["created_at"]})
    assert [it["id"] for it in newer["results"]] == [made[-1]["id"]] and "created_before" in older["next"]
    assert made[-1]["id"] not in str(older)

    async def outage(*_, **__):
        raise Unavailable("PostgreSQL failed", "at its address")

    monkeypatch.setattr(Jobs, "settled", outage)
    assert (await predict(relay.http, headers=WAIT))["status"] == "starting"
    monkeypatch.setattr(Submission, "create", outage)
    keyless, keyed = [
        await relay.http.post(CREATE, json={"input": {}}, headers=it) for it in ({}, {"Idempotency-Key": "k"})
    ]
    assert [(it.status_code, it.headers.get("x-should-retry")) for it in (keyless, keyed)] == [
        (503, "false"),
        (503, None),
    ]
