"""Providers that do not behave like the simulators, each described in settings alone and run in one installation."""

import json

import httpx
import pytest
from aiohttp import web
from anyio.from_thread import start_blocking_portal

from tests.support.endpoint import Endpoint
from tests.support.shared import shared_installation
from tests.support.values import image
from tests.support.waiting import eventually

OPERATIONS = """
create = "POST /jobs"
status = "GET /{+id}"
reply = { id = "$.name", output = "$.response", error = "$.error.message" }
rules = [
    { when = "$.error.message", then = "failed" },
    { when = "$.done == true", then = "completed" },
    { then = "running" },
]
"""
PLAIN = """
create = "POST /jobs"
status = "GET /jobs/{id}"
states = { running = "busy", completed = "done" }
"""
CODES = 'rules = [{ when = "$.code == 402", then = "hold_account" }, { when = "$.code >= 1000", then = "rejected" }]'
OPERATION, MADE = {"name": "models/m/operations/1"}, {"POST /jobs": {"id": "1"}}
# Each account's settings, and its provider's replies. In a reply, ORIGIN stands for the provider's address.
PROVIDERS = {
    "open": (OPERATIONS, {"POST /jobs": OPERATION, "GET /models/m/operations/1": OPERATION}),
    "blocked": (
        OPERATIONS,
        {"POST /jobs": OPERATION, "GET /models/m/operations/1": {"done": True, "error": {"message": "Blocked."}}},
    ),
    "broke": (PLAIN + CODES, {"POST /jobs": {"code": 402, "msg": "Balance too low"}}),
    "policy": (PLAIN + CODES, {"POST /jobs": {"code": 1301, "message": "content policy"}}),
    "moderated": (
        PLAIN + """rules = [{ http = 400, when = "$.code == 'imagine:content-moderated'", then = "failed" }]""",
        MADE | {"GET /jobs/1": (400, {"code": "imagine:content-moderated"})},
    ),
    "embedded": (
        PLAIN + 'reply = { embedded_json = "$.resultJson", output = "$.resultJson", files = "$.resultUrls" }',
        MADE | {"GET /jobs/1": {"status": "done", "resultJson": '{"resultUrls": ["ORIGIN/out.png"]}'}},
    ),
    "misnamed": (
        PLAIN + 'reply.files = "$.video"',
        MADE | {"GET /jobs/1": {"status": "done", "note": "Moved.", "image": "ORIGIN/out.png"}},
    ),
    "unruled": (PLAIN, {"POST /jobs": {"ret": -7, "why": "Balance too low"}}),
    "unread": (PLAIN, MADE | {"GET /jobs/1": (400, {"code": "imagine:content-moderated"})}),
    "twice": (
        PLAIN
        + """
        api_key = "key"
        result = "GET /results/{reply.result_id}"
        download = "GET /results/{reply.files.0}/content"
        reply = { usage = "$.usage", cost = "$.price" }
        """,
        MADE
        | {
            "GET /jobs/1": {"status": "done", "result_id": "r", "usage": {"seconds": "2.50"}},
            "GET /results/r": {"files": ["f"], "price": 0.015},
        },
    ),
    "pushed": (
        """
        create = "POST /jobs?callback={webhook_url}"
        webhook.scheme = "token"
        reply = { output = "$.result", files = "$.image" }
        states = { completed = "done" }
        """,
        MADE,
    ),
}


@pytest.fixture(scope="module")
def provider():
    async def answer(request):
        account, _, path = request.raw_path[1:].partition("?")[0].partition("/")
        if account == "out.png" or (path.endswith("/content") and request.headers.get("Authorization") == "Bearer key"):
            return web.Response(body=image("PNG"))
        endpoint.callbacks += request.query.getall("callback", [])
        reply = PROVIDERS[account][1].get(f"{request.method} /{path}", (404, {}))
        status, body = reply if isinstance(reply, tuple) else (200, reply)
        return web.json_response(text=json.dumps(body).replace("ORIGIN", endpoint.url), status=status)

    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Endpoint(answer)) as endpoint:
        endpoint.callbacks = []
        yield endpoint


@pytest.fixture(scope="module")
def shared_relay(cluster, provider, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    (folder / "accounts.toml").write_text(
        "\n".join(
            f'[providers.{name}]\nkind = "http"\nbase_url = "{provider.url}/{name}"\nasset_hosts = "127.0.0.1"\n{text}'
            for name, (text, _) in PROVIDERS.items()
        )
    )
    settings = {"config": folder / "accounts.toml", "timing.proof_grace_seconds": 1, "timing.end_grace_seconds": 1}
    with shared_installation(cluster, folder, settings=settings) as relay:
        yield relay


async def submit(tenant, account, **options):
    return await tenant.client.submit(account, "m", {}, key=account, **options)


async def test_an_operation_without_done_is_running_and_its_id_keeps_its_slashes(tenant, provider):
    job = await submit(tenant, "open")
    await eventually(lambda: sum(path == "/open/models/m/operations/1" for path, _, _ in provider.requests) > 1)
    job = await tenant.when(job, lambda now: now.state not in ("creating", "queued"))
    assert (job.state, job.provider_job_id, job.waiting.last_error) == ("running", OPERATION["name"], None)


async def test_an_operation_that_is_done_with_an_error_fails_with_its_message(tenant):
    job = await tenant.ended(await submit(tenant, "blocked"))
    assert (job.state, job.error.code, job.error.message) == ("failed", "provider_failed", "Blocked.")


async def test_an_empty_balance_within_a_200_holds_the_account(tenant):
    job = await tenant.when(await submit(tenant, "broke"), lambda now: now.waiting.on == "provider_account")
    assert job.state == "creating" and "Balance too low" in job.waiting.last_error


async def test_a_refusal_within_a_200_rejects_the_job(tenant):
    job = await tenant.ended(await submit(tenant, "policy"))
    assert job.error.code == "provider_rejected" and "content policy (1301)" in job.error.message


async def test_moderation_in_a_status_calls_400_fails_the_job(tenant):
    job = await tenant.ended(await submit(tenant, "moderated"))
    assert job.error.code == "provider_failed" and "imagine:content-moderated" in job.error.message


async def test_a_file_in_json_within_a_string_is_copied(tenant):
    job = await tenant.ended(await submit(tenant, "embedded"))
    [file] = job.output_assets
    assert (job.state, job.output, file.content_type) == ("completed", {"resultUrls": [file.url]}, "image/png")


async def test_a_success_without_its_named_file_fails_and_keeps_what_it_has(tenant):
    job = await tenant.ended(await submit(tenant, "misnamed"))
    assert job.state == "failed" and "reply.files ($.video) finds no file" in job.error.message
    assert "Moved." in job.error.message and job.output["image"] == job.output_assets[0].url


async def test_what_no_rule_reads_still_shows_on_the_job(tenant):
    doubted, overdue = await submit(tenant, "unruled"), await submit(tenant, "unread", deadline_seconds=8)
    doubted = await tenant.when(doubted, lambda now: now.waiting.on == "review")
    assert "Balance too low" in doubted.waiting.last_error
    overdue = await tenant.ended(overdue)
    assert overdue.error.code == "deadline_exceeded" and "imagine:content-moderated" in overdue.error.message


async def test_a_result_and_its_file_come_from_further_calls(tenant):
    job = await tenant.ended(await submit(tenant, "twice"))
    assert job.output == {"files": ["f"], "price": 0.015, "download": job.output_assets[0].url}
    assert (job.usage, job.cost.amount, job.cost.basis) == ({"seconds": 2.5}, "0.015", "provider")


async def test_a_result_can_come_by_webhook_alone(tenant, provider):
    job = await tenant.when(await submit(tenant, "pushed"), lambda now: now.provider_job_id)
    [url], body = provider.callbacks, {"id": "1", "status": "done", "result": {"image": f"{provider.url}/out.png"}}
    async with httpx.AsyncClient(trust_env=False) as http:
        assert (await http.post(url.rpartition("/")[0], json=body)).status_code == 401
        assert (await http.post(url, json=body)).status_code == 200
    job = await tenant.ended(job)
    assert (job.state, job.output) == ("completed", {"image": job.output_assets[0].url})
    assert [path for path, _, _ in provider.requests if path.startswith("/pushed")] == ["/pushed/jobs"]
