"""Ways in which a result, a key or another tenant's data must not get out."""

import asyncio
import json

import msgspec
import pytest

from jobrelay.client import ApiError, calls
from jobrelay.ledger.recovery import import_transitions
from jobrelay.net.sealing import seal, unseal
from jobrelay.schemas.events import Transition
from jobrelay.schemas.names import new_id
from jobrelay.service.access import REMEMBER_SECONDS
from jobrelay.sim.openai import OpenAISim
from tests.support.facade import ROOT, VERSION, predict
from tests.support.keys import revoke
from tests.support.relay import MODEL, SECRET_KEY
from tests.support.values import settings_with
from tests.support.waiting import eventually

RESULT = "the-result"
SCRIPT = {"hold": True, "output": RESULT}


async def watchers(relay, key):
    """Every way to wait for a job, each as a task that gives its answer. All are open when this returns."""
    http, streaming = relay.http_with(key), {"accept": "text/event-stream"}
    prediction = await predict(http, {"hold": True, "output": RESULT})
    path, waiting = f"/v1/jobs/{prediction['id']}", {"prefer": "wait=50"}
    read = (await http.get(prediction["urls"]["get"])).json()
    [listed] = (await http.get(f"{ROOT}/predictions")).json()["results"]
    assert read["urls"] == listed["urls"] == prediction["urls"]
    job_input = {"sim": SCRIPT}
    create = {"provider": "replicate", "model": MODEL, "input": job_input}
    asked = {
        "events": http.get(f"{path}/events", headers=streaming),
        "live": http.get(f"{path}/live", headers=streaming),
        "stream": relay.http_with().get(prediction["urls"]["stream"]),
        "read": http.get(path, headers=waiting),
        "create": http.post("/v1/jobs", json=create, headers=waiting | {"idempotency-key": "k"}),
        "predict": http.post(
            f"{ROOT}/models/{MODEL}/predictions", json={"input": {"n": 1, **job_input}}, headers=waiting
        ),
    }
    tasks = {name: asyncio.create_task(request) for name, request in asked.items()}

    async def all_run():
        return len((await http.get("/v1/jobs?state=running")).json()["items"]) == 3

    await eventually(all_run)
    assert not any(task.done() for task in tasks.values())
    return tasks


@pytest.mark.parametrize("then", ["nothing happens", "the job ends"])
async def test_no_stream_or_wait_outlives_its_key(relay, then):
    alice, bob = await relay.new_key("alice"), await relay.new_key("bob")
    hers, his = await asyncio.gather(watchers(relay, alice), watchers(relay, bob))
    await revoke(relay, alice)
    if then == "nothing happens":
        await asyncio.wait_for(asyncio.gather(*hers.values()), 30)
    else:
        await asyncio.sleep(REMEMBER_SECONDS)
    await relay.sim.finish()

    answers = {name: await task for name, task in hers.items()}
    assert {name: it.status_code for name, it in answers.items() if it.status_code != 200} == {
        "read": 401,
        "create": 401,
        "predict": 201,  # Its job is recorded, and an error would make an SDK pay again.
    }
    assert answers.pop("predict").json()["output"] is None and "event: error" in answers["stream"].text
    assert not [name for name, it in answers.items() if RESULT in it.text]
    assert all([RESULT in (await task).text for task in his.values()])

    stream = str(answers["stream"].url)
    job_id, _, rest = stream.rpartition("/")[2].split(".", 2)
    assert (await relay.http_with().get(stream)).status_code == 401
    assert (await relay.http_with().get(f"{ROOT}/streams/{job_id}.{rest}")).status_code == 404


def escaped(text, backslashes=1):
    return "".join("\\" * backslashes + f"u{ord(it):04X}" for it in text)


async def test_a_request_that_holds_its_own_key_is_refused_before_anything_is_stored(relay):
    key, native = relay.api_key, f'"provider": "replicate", "model": "{MODEL}"'
    routes = {
        "/v1/jobs": native,
        f"{ROOT}/predictions": f'"version": "{VERSION}"',
        f"{ROOT}/models/{MODEL}/predictions": '"stream": false',
        f"{ROOT}/deployments/acme/live/predictions": '"stream": false',
        f"{ROOT}/models/{MODEL}/versions/{VERSION}/trainings": '"destination": "acme/tuned"',
    }

    async def refusal(path, body, request_key="k"):
        answer = await relay.http.post(path, content=body, headers={"idempotency-key": request_key})
        assert key[3:] not in answer.text
        return answer.status_code in (400, 422) and answer.json()["code"]

    for path, fields in routes.items():
        for text in (
            key,
            f"Bearer {key}",
            key[3:],
            escaped(key),
            key[:9] + escaped(key[9]) + key[10:],
            escaped(key, 2),
        ):
            body = f'{{{fields}, "input": {{"client": {{"auth": "{text}"}}}}}}'
            assert await refusal(path, body) == "request_holds_key", (path, text)
        assert await refusal(path, f'{{{fields}, "input": {{}}}}', key) == "request_holds_key"
    for field in (f'"metadata": {{"a": "{key}"}}', f'"callback_url": "https://hooks.test/?key={key}"'):
        assert await refusal("/v1/jobs", f'{{{native}, "input": {{}}, {field}}}') == "request_holds_key"
    assert await relay.sql("SELECT FROM jobs") == []
    assert not await refusal("/v1/jobs", f'{{{native}, "input": {{"a": "{escaped(key[:-1])} \\u00e9\\n"}}}}')


def test_a_sealed_url_opens_only_for_its_job_and_secret():
    url = "https://hooks.test/?token=1"
    sealed = seal(SECRET_KEY, "job_1", url)
    ours, other = settings_with(), settings_with(secret_key="another key, just as long")
    assert unseal(ours, "job_1", sealed) == url and sealed != seal(SECRET_KEY, "job_1", url)
    for wrong in ((ours, "job_2", sealed), (other, "job_1", sealed), (ours, "job_1", sealed[:8])):
        assert unseal(*wrong) is None


async def test_recovery_opens_a_plain_callback_url_and_survives_one_that_it_cannot_unseal(idle_relay):
    relay, url = idle_relay, "https://hooks.test/?token=1"
    node = await relay.start(["api", "publisher"])
    await relay.submit(callback_url=url)
    [record] = await eventually(lambda: relay.records("transitions"))
    plain, foreign = (msgspec.json.decode(record.value(), type=Transition) for _ in range(2))
    for event in (plain, foreign):
        event.job_id = event.job.job_id = event.job.request_key = new_id("job")
    plain.sealed_callback_url, plain.job.callback_url = None, url
    await import_transitions(node.process.ledger, [plain, foreign], lambda tenant, route: None)
    assert await relay.sql("SELECT callback_url FROM jobs ORDER BY callback_url") == [(url,), (url,), (None,)]


async def test_no_tenant_names_what_anothers_job_made_at_openai(idle_relay):
    relay, sim = idle_relay, OpenAISim(run_seconds=0.02)
    await relay.add_account("openai", sim)
    relay.configure({"timing.poll_first_with_webhooks_seconds": 0.1})
    await relay.start()
    alice, bob = [relay.client_with(await relay.new_key(name)) for name in ("alice", "bob")]

    async def run(client, model, job_input):
        return await relay.ended(await client.submit("openai", model, job_input, key=new_id("k")))

    def naming(fields):
        return sim.job_input({"shape": "none"}) | fields

    conversation, item, cell = (f"{prefix}_{'a' * 24}" for prefix in ("conv", "msg", "cfile"))
    owners_file, owners_container = f"file-{'b' * 24}", f"cntr_{'b' * 24}"
    owners_tools = {"tools": [{"type": "code_interpreter", "container": owners_container}]}
    output = [
        {"type": "code_interpreter_call", "container_id": owners_container},
        {"id": item, "content": [{"annotations": [{"type": "file_citation", "file_id": owners_file}]}]},
        {"content": [{"annotations": [{"container_id": f"cntr_{'a' * 24}", "file_id": cell}]}]},
    ]
    response, batch = await asyncio.gather(
        run(alice, sim.model, sim.job_input({"output": output}) | {"conversation": conversation, **owners_tools}),
        run(alice, "batch", sim.batch_input()),
    )
    [uploaded] = sim.uploads
    files = (uploaded, f"file-{batch.provider_job_id}-output", cell)
    hers = [
        {"previous_response_id": response.provider_job_id},
        {"conversation": {"id": conversation}},
        {"input": [{"type": "item_reference", "id": item}]},
        {"tools": [{"type": "code_interpreter", "container": f"cntr_{'a' * 24}"}]},
        {"input": batch.provider_job_id},
        *({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": it}]}]} for it in files),
    ]
    await relay.client.send(calls.erase_job(response.job_id))

    def row(fields):
        return {"custom_id": "row", "method": "POST", "url": "/v1/responses", "body": {"model": "gpt", **fields}}

    def as_batch(**rows):
        return {"endpoint": "/v1/responses", **rows}

    refused = [("batch", as_batch(input_file_id=uploaded))]
    refused += [it for fields in hers for it in ((sim.model, fields), ("batch", as_batch(requests=[row(fields)])))]
    for model, job_input in refused:
        with pytest.raises(ApiError) as refusal:
            await run(bob, model, job_input)
        assert (refusal.value.status, refusal.value.code) == (403, "resource_of_another_tenant")

    # The rows of a file are read when the job is sent. This id is escaped, and lies across two of the store's chunks.
    line = json.dumps(row(hers[0])).replace(response.provider_job_id, escaped(response.provider_job_id))
    path = relay.folder / "rows.jsonl"
    path.write_text(" " * (8 * 2**20 - line.index("\\u") - 50) + line)
    failed = await run(bob, "batch", as_batch(input_file={"$asset": (await bob.upload(path)).asset_id}))
    assert failed.error.code == "provider_rejected" and "another tenant" in failed.error.message
    assert (len(sim.bills), len(sim.uploads)) == (2, 1)

    owners = {"input": [{"type": "input_file", "file_id": owners_file}], **owners_tools}
    allowed = [run(alice, sim.model, naming(fields)) for fields in hers] + [run(bob, sim.model, naming(owners))]
    allowed.append(run(alice, "batch", as_batch(input_file_id=uploaded)))
    assert {job.state for job in await asyncio.gather(*allowed)} == {"completed"}
