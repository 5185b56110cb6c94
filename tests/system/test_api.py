import asyncio

import orjson
import pytest

from jobrelay.client import calls
from tests.support.relay import MODEL
from tests.support.shared import shared_installation
from tests.support.waiting import eventually

REQUEST = {"provider": "replicate", "model": MODEL, "input": {"prompt": "a fox"}}


@pytest.fixture(scope="module")
def shared_relay(cluster, tmp_path_factory):
    settings = {"limits.body_bytes_max": 100_000}
    with shared_installation(cluster, tmp_path_factory.mktemp("shared"), ["api"], settings) as relay:
        yield relay


@pytest.fixture
async def api(idle_relay):
    """No worker runs, so nothing reaches the provider."""
    await idle_relay.start(["api"])
    return idle_relay


def post(relay, body=REQUEST, key="k", **headers):
    content = body if isinstance(body, bytes) else orjson.dumps(body)
    return relay.http.post("/v1/jobs", content=content, headers={"Idempotency-Key": key, **headers} if key else {})


async def test_a_create_is_recorded_before_any_provider_call_and_repeats_return_it(api):
    answers = await asyncio.gather(*(post(api) for _ in range(30)))
    assert sorted(answer.status_code for answer in answers) == [200] * 29 + [201]
    (job_id,) = {answer.json()["job_id"] for answer in answers}
    assert answers[0].headers["location"] == f"/v1/jobs/{job_id}"
    assert (answers[0].json()["state"], answers[0].json()["waiting"]["on"]) == ("creating", "submit")
    assert await api.sql("SELECT job_id, state FROM operations") == [(job_id, "pending")]
    assert api.sim.calls == []
    respelled = b'\xef\xbb\xbf{"input": {"prompt":"a f\\u006fx"},\r\n"model":"acme/painter","provider":"replicate"}'
    assert (await post(api, respelled)).json()["job_id"] == job_id


async def test_the_same_key_with_another_request_is_refused_and_reviewed_once(api):
    job_id = (await post(api)).json()["job_id"]
    for prompt in ("a dog", "a cat"):
        answer = await post(api, REQUEST | {"input": {"prompt": prompt}})
        assert (answer.status_code, answer.json()["code"]) == (409, "key_conflict")
    assert [(it.reason, it.job_id, it.recommended) for it in await api.reviews()] == [
        ("key_conflict", job_id, "dismiss")
    ]


async def test_bad_requests_name_their_cause_and_record_nothing(tenant):
    async def endless():
        for _ in range(200):
            yield b" " * 1000

    cases = [
        (post(tenant, key=None), 400, "key_missing", "Idempotency-Key"),
        (post(tenant, key="k" * 256), 400, "invalid_key", "255"),
        (post(tenant, b'{"provider":'), 400, "body_malformed", "JSON"),
        (post(tenant, b'{"provider":"replicate","input":{"a":"\xff"}}'), 400, "body_malformed", "UTF-8"),
        (post(tenant, b"[" * 5000), 400, "json_too_deep", "limits.json_depth_max"),
        (post(tenant, b" " * 100_001), 413, "body_too_large", "limits.body_bytes_max"),
        (tenant.http.post("/v1/jobs", content=endless()), 413, "body_too_large", "limits.body_bytes_max"),
        (post(tenant, REQUEST | {"provider": "fal"}), 400, "provider_unknown", "replicate"),
        (post(tenant, REQUEST | {"model": "flux"}), 400, "invalid_model", "owner/name"),
        (post(tenant, REQUEST | {"inputs": {}}), 400, "invalid_request", "inputs"),
        (post(tenant, REQUEST | {"input": "text"}), 400, "invalid_request", "`input` must be a JSON object"),
        (post(tenant, REQUEST | {"input": None}), 400, "invalid_request", "`input` is missing"),
        (post(tenant, REQUEST | {"metadata": {"a": "x" * 20_000}}), 400, "invalid_request", "metadata"),
        (post(tenant, REQUEST | {"deadline_seconds": 0}), 400, "invalid_request", "deadline_seconds"),
        (post(tenant, REQUEST | {"source": {"id": "a\x00", "version": 1}}), 400, "invalid_request", "source.id"),
        (post(tenant, REQUEST | {"source": {"id": "a", "version": "1"}}), 400, "invalid_request", "source.version"),
        (tenant.http.get("/v1/jobs?state=done"), 400, "invalid_request", "state"),
        (tenant.http.get("/v1/jobs?source_id=%00"), 400, "invalid_request", "source_id"),
        (tenant.http.get("/v1/jobs/%00"), 404, "job_not_found", "no job"),
        (tenant.http.get("/v2/jobs"), 404, "not_found", "/openapi.json"),
        (tenant.http.post("/webhooks/replicate"), 404, "role_not_here", "receiver"),
        (tenant.http_with(None).get("/v1/jobs"), 401, "key_required", "Bearer"),
        (tenant.http_with("jr_wrong").get("/v1/jobs"), 401, "key_invalid", "unknown"),
    ]
    for request, status, code, cause in cases:
        answer = await request
        problem = answer.json()
        assert (answer.status_code, problem["status"], problem["code"]) == (status, status, code), problem
        assert cause in problem["detail"] and answer.headers["content-type"] == "application/problem+json"
    assert await tenant.sql("SELECT count(*) FROM jobs WHERE tenant = %s", tenant.tenant) == [(0,)]


async def test_lists_page_without_gaps_and_filter(tenant):
    jobs = await tenant.submit_many(25)
    versioned = await tenant.submit(source={"id": "doc", "version": 1})
    await tenant.client.cancel(jobs[3].job_id)

    async def ids(**filters):
        return [job.job_id async for job in tenant.client.each(calls.jobs(limit=7, **filters))]

    assert await ids() == sorted((job.job_id for job in [*jobs, versioned]), reverse=True)
    assert await ids(state="canceled") == await ids(request_key=jobs[3].request_key) == [jobs[3].job_id]
    assert await ids(source_id="doc", provider="replicate") == [versioned.job_id]
    assert await ids(provider="other") == await ids(source_id="' OR 1=1 --") == []


async def test_prefer_wait_holds_for_the_end_in_another_process_or_for_its_time(api):
    assert (await post(api, Prefer="wait=1")).json()["state"] == "creating"
    waiting = asyncio.create_task(post(api, Prefer="respond-async, wait=50"))
    api.configure({"public_url": None})
    await api.start(["submitter", "poller", "processor", "finalizer"])
    assert (await waiting).json()["state"] == "completed"


async def test_a_stopping_process_answers_those_who_wait(api):
    waiting = asyncio.create_task(post(api, Prefer="wait=300"))
    await eventually(lambda: api.sql("SELECT FROM jobs"))
    await api.stop_all()
    assert (await waiting).status_code == 201


async def test_openapi_and_health(tenant):
    document = (await tenant.http.get("/openapi.json")).json()
    create = document["paths"]["/v1/jobs"]["post"]
    assert create["requestBody"]["content"]["application/json"]["schema"]["$ref"].endswith("/JobRequest")
    assert {"Job", "Problem", "Review"} <= set(document["components"]["schemas"])
    assert (await tenant.http.get("/healthz")).status_code == 200
    ready = await tenant.http.get("/readyz")
    assert ready.status_code == 200 and set(ready.json()) == {"kafka", "storage", "database", "publisher"}
