"""The API with no faults, and what a script changes."""

import json

import pytest

WAIT = {"Prefer": "wait"}


async def test_a_twenty_digit_integer_survives(sim, caller):
    given = {"seed": 99999999999999999999, "low": -99999999999999999999}
    id = (await caller.start(input=given))["id"]
    assert given.items() <= (await caller.read(id))["input"].items()
    assert given.items() <= sim.bills[0][1].items()


@pytest.mark.parametrize("status", ["succeeded", "failed", "canceled", "aborted", "paused"])
async def test_a_script_chooses_the_end(caller, status):
    prediction = await caller.start(headers=WAIT, status=status)
    assert prediction["status"] == status
    assert (prediction["output"] is not None) == (status == "succeeded")


async def test_a_failed_job_keeps_the_files_that_its_script_names(sim, caller):
    prediction = await caller.start(immediate=True, status="failed", files=2)
    assert len(prediction["output"]) == len(sim.predictions[prediction["id"]].file_sha256s) == 2


async def test_finish_ends_only_held_predictions(sim, caller):
    scripts = [{"hold": True}, {"hold": "starting"}, {"run_seconds": 600}, {"start_seconds": 600}]
    ids = [(await caller.start(**script))["id"] for script in scripts]
    assert [(await caller.read(id))["status"] for id in ids] == ["processing", "starting"] * 2
    await sim.finish(None, status="failed")
    assert [(await caller.read(id))["status"] for id in ids] == ["failed", "failed", "processing", "starting"]


async def test_a_wait_that_runs_out_reads_starting(sim, caller):
    reply = await caller.create({"Prefer": "wait=1"}, hold=True)
    assert (reply.json()["status"], reply.headers["Preference-Applied"]) == ("starting", "wait=1")
    assert sim.predictions[reply.json()["id"]].status == "processing"


async def test_cancel_after_aborts_the_queued_and_cancels_the_running(sim, caller, until):
    for hold in ("starting", True):
        assert "deadline" in await caller.start(headers={"Cancel-After": "5s"}, hold=hold)
    await until(lambda: all(prediction.ended for prediction in sim.predictions.values()))
    assert [prediction.status for prediction in sim.predictions.values()] == ["aborted", "canceled"]


async def test_output_shapes(sim, caller):
    async def output(**script):
        reply = await caller.create(immediate=True, **script)
        folder = f"{sim.url}/files/{reply.json()['id']}/"
        return json.loads(reply.text.replace(folder, ""))["output"]

    assert await output(shape="file") == "out-0.png"
    assert await output(files=2) == ["out-0.png", "out-1.png"]
    assert await output(shape="object") == {"image_0": "out-0.png"}
    assert await output(shape="nested") == [{"image": "out-0.png", "caption": "Image 0"}]
    assert await output(shape="text") == "".join(await output(shape="tokens")) == "A simulated answer."
    assert await output(shape="none") is await output(output=None) is None
    assert await output(output={"score": 1}) == {"score": 1}


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        ({"version": "a/b"}, {}, "input"),
        ({"version": "12ab", "input": {}}, {}, "version does not exist"),
        ({"version": "a/b", "input": {}, "webhook": "nowhere"}, {}, "HTTPS"),
        ({"version": "a/b", "input": {}, "webhook_events_filter": ["done"]}, {}, "done"),
        ({"version": "a/b", "input": {"sim": {"reject": "512x512 is too small"}}}, {}, "512x512"),
        ({"version": "a/b", "input": {"sim": {"holds": True}}}, {}, "holds"),
        ({"version": "a/b", "input": {"sim": {"file_bytes": 10}}}, {}, "file_bytes"),
        ({"version": "a/b", "input": {}}, {"Cancel-After": "4"}, "Cancel-After"),
        ({"version": "a/b", "input": {}}, {"Prefer": "wait=61"}, "Prefer"),
    ],
)
async def test_a_bad_create_is_refused_and_not_billed(sim, caller, body, headers, cause):
    reply = await caller.post("/predictions", json=body, headers=headers)
    assert (reply.status_code, reply.headers["Content-Type"]) == (422, "application/problem+json")
    assert cause in reply.json()["detail"]
    assert sim.bills == []


async def test_unknown_things_and_broken_json(caller):
    assert (await caller.get("/predictions/unknown")).json()["status"] == 404
    assert (await caller.get("/collections")).json()["status"] == 404
    assert (await caller.post("/predictions", content=b'{"input"')).json()["status"] == 400
    assert (await caller.get("/predictions?cursor=*")).json()["status"] == 422


async def test_list_filters_include_the_start_and_exclude_the_end(caller):
    made = [await caller.start() for _ in range(4)]
    query = {"created_after": made[1]["created_at"], "created_before": made[3]["created_at"]}
    page = (await caller.get("/predictions", params=query)).json()
    assert [item["id"] for item in page["results"]] == [made[2]["id"], made[1]["id"]]


async def test_switches_for_what_replicate_leaves_open(sim, caller, receiver):
    async def listed():
        return (await caller.get("/predictions")).json()["results"]

    id = (await caller.subscribe(receiver, immediate=True))["id"]
    assert (await caller.read(id))["webhook"] == receiver.url
    assert (await listed())[0].keys() & {"input", "webhook"} == {"input"}
    assert (await caller.post(f"/predictions/{id}/cancel")).json()["status"] == "succeeded"

    sim.faults.update({"echo_webhook": False, "list_has_webhook": True, "list_has_input": False})
    assert "webhook" not in await caller.read(id)
    assert (await listed())[0].keys() & {"input", "webhook"} == {"webhook"}
    sim.faults.update({"cancel_finished_status": 409, "list_delay_seconds": 600})
    assert (await caller.post(f"/predictions/{id}/cancel")).status_code == 409
    assert await listed() == []


async def test_the_report_and_changing_faults_over_http(sim, caller, receiver):
    assert (await caller.patch(f"{sim.url}/_sim/faults", json={"duplicate_webhook": 1})).status_code == 200
    refusal = await caller.patch(f"{sim.url}/_sim/faults", json={"read_5xx": 1, "file_5xx": 2})
    assert (refusal.status_code, sim.faults.read_5xx) == (422, 0)

    id = (await caller.subscribe(receiver, webhook_before_reply=True))["id"]
    report = (await caller.get(f"{sim.url}/_sim/report")).json()
    prediction = sim.predictions[id]
    assert report["bills"][0].pop("terminal_webhook_at") == pytest.approx(prediction.completed_at.timestamp())
    bill = {"id": id, "input": prediction.input, "status": "succeeded", "webhook": receiver.url}
    bill |= {"fetchable": [True], "whole_downloads": [0], "page_fetches": 0}
    assert report["bills"] == [{**bill, "file_sha256s": prediction.file_sha256s}]
    assert report["faults"] == {"duplicate_webhook": 1}
