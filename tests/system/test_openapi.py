"""schemathesis sends every route what the document allows and what it forbids, with real ids and made-up ones."""

import asyncio
from collections import defaultdict

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from jobrelay.client import ApiError, calls
from tests.support.relay import MODEL
from tests.support.waiting import eventually

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
# Random requests would seldom get past the first check of these routes.
GOOD_BODIES = {
    "create_job": {"provider": "replicate", "model": MODEL, "input": {}, "source": {"id": "new", "version": 1}},
    "resolve_review": {"action": "dismiss", "reason": "seen"},
    "rotate_callback_secret": {"from_generation": 1},
    "erase": {"tenant": "default"},
    "create_link": {},
    "create_jobs": {"jobs": [{"provider": "replicate", "model": MODEL, "input": {}, "key": "one"}, {}]},
    "create_token": {"user": "ann"},
    "set_budget": {"amount": "5"},
    "close_group": {},
    "cancel_group": {},
    **{
        f"{verb}_{what}": {"ids": [99]}
        for verb in ("retry", "discard")
        for what in ("dead_letters", "unmatched_events")
    },
    "upload_file": b"bytes",
}
GOOD_QUERIES = {"resend_callbacks": {"since": "2020-01-01T00:00:00Z"}}


async def things_that_exist(relay):
    """Values for each path parameter. From here on only the API runs, so no generated URL is ever called."""
    await relay.start()
    completed = await relay.run(source={"id": "doc", "version": 1}, user="ann", group="album")
    failed = await relay.run({"status": "failed"})
    await relay.post_webhook({"id": "unmatched", "status": "processing"})
    await relay.post_webhook({"no": "prediction"})
    ((letter_id,),) = await eventually(lambda: relay.sql("SELECT id FROM dead_letters"))
    await relay.stop_all()
    relay.configure({"callbacks.private_hosts": "127.0.0.1"})
    await relay.start(["api"])
    canceled = await relay.client.cancel((await relay.submit(callback_url=relay.url)).job_id)
    still_open = await relay.submit(key="taken")
    with pytest.raises(ApiError, match="another request"):
        await relay.submit(key="taken")
    output = completed.output_assets[0].asset_id
    upload = (await relay.http.post("/v1/files", content=b"bytes")).json()["asset_id"]
    await relay.client.set_budget("ann", "5")
    return {
        "job_id": [job.job_id for job in (canceled, completed, failed, still_open)],
        "asset_id": [output, upload],
        "review_id": [review.review_id for review in await relay.reviews()],
        "token": [(await relay.client.send(calls.link(output))).url.split("/")[-2]],
        "name": ["file.png"],
        "letter_id": [letter_id],
        "source_id": ["doc"],
        "user": ["ann"],
        "group": ["album"],
        "provider": ["replicate"],
    }


def exercise(relay, real, examples):
    """The statuses that each operation answered with."""
    schema = schemathesis.openapi.from_url(f"{relay.url}/openapi.json")
    schema.validate()
    statuses = defaultdict(set)

    def send(case):
        # A wait for a job that no worker runs would only take time.
        headers = {"Authorization": f"Bearer {relay.api_key}", "Prefer": "wait=0"}
        statuses[case.operation.label].add(case.call_and_validate(headers=headers, checks=CHECKS).status_code)

    get_asset, get_events = (schema[path]["GET"] for path in ("/v1/assets/{asset_id}", "/v1/jobs/{job_id}/events"))
    for headers in ({"Range": "bytes=1-2"}, {"Range": "bytes=999999-"}, {"If-None-Match": "*"}):
        send(get_asset.Case(path_parameters={"asset_id": real["asset_id"][0]}, headers=headers))
    for last in ("0", "end"):
        headers = {"Accept": "text/event-stream", "Last-Event-ID": last}
        send(get_events.Case(path_parameters={"job_id": real["job_id"][0]}, headers=headers))
    assert (statuses[get_asset.label], statuses[get_events.label]) == ({206, 304, 416}, {200, 204})

    operations = [result.ok() for result in schema.get_all_operations()]
    # What erases goes last.
    operations.sort(key=lambda it: (it.path == "/v1/erasures", it.method.upper() == "DELETE", -len(it.path)))
    for operation in operations:
        names = [parameter.name for parameter in operation.path_parameters]
        name = operation.definition.raw["operationId"]
        good = {part: its[name] for part, its in (("body", GOOD_BODIES), ("query", GOOD_QUERIES)) if name in its}
        for turn in range(4):
            send(operation.Case(path_parameters={it: real[it][turn % len(real[it])] for it in names}, **good))

        @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
        @given(
            st.one_of(operation.as_strategy(generation_mode=mode) for mode in GenerationMode),
            st.none() | st.fixed_dictionaries({it: st.sampled_from(real[it]) for it in names}),
        )
        def fuzz(case, real_path):
            if real_path:
                case.path_parameters = real_path
            if isinstance(case.body, dict) and isinstance(case.body.get("provider"), str) and real_path is not None:
                case.body["provider"] = "replicate"
            send(case)

        fuzz()
    return statuses


@pytest.mark.timeout(900)
@pytest.mark.parametrize("examples", [12, pytest.param(300, marks=pytest.mark.long)])
async def test_no_request_gets_a_5xx_and_every_answer_agrees_with_the_document(idle_relay, examples):
    statuses = await asyncio.to_thread(exercise, idle_relay, await things_that_exist(idle_relay), examples)
    assert len(statuses) > 20 and [label for label, seen in statuses.items() if min(seen) >= 300] == []
