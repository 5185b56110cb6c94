"""What one reply means to a described provider's adapter."""

import json

import pytest
from aiohttp import web

from jobrelay.adapters.http_provider.templates import method_and_path
from jobrelay.adapters.types import NotNow, Order, ProviderJob
from jobrelay.net.http import CallFailed
from jobrelay.schemas.errors import Refusal
from jobrelay.settings.http_provider import Call
from tests.support.described import described

PLAIN = """
kind = "http"
create = "POST /jobs"
status = "GET /jobs/{id}"
cancel = "POST /jobs/{id}/cancel"
states = { running = "busy", completed = "done", failed = "error" }
"""
LINK = "https://files.test/out.png"
JOB = ProviderJob("1", "m")


def rule(text):
    return f"{PLAIN}rules = [{{ {text} }}]"


def preset(name):
    return f'preset = "{name}"\napi_key = "a-key-to-hide"\n'


def answering(*replies):
    """Each reply is a status and a body. Text is sent as it is."""
    waiting = list(replies)

    async def answer(_):
        status, body = waiting.pop(0)
        return web.Response(status=status, text=body if isinstance(body, str) else json.dumps(body))

    return answer


async def meaning_of(adapter, call):
    """The state or the kind of failure, and what is said beside it."""
    try:
        record = await (adapter.create(Order("m", "{}", "job-1")) if call == "create" else getattr(adapter, call)(JOB))
    except NotNow as error:
        return "hold_model" if error.is_throttle else "hold_account", f"{error} Wait {error.retry_after_seconds}"
    except CallFailed as error:
        return type(error).__name__, str(error)
    if record is None:
        return None, ""
    assert adapter.parse(record.payload).observation == record.observation
    return record.observation.state, record.observation.error or ""


FAILS, REJECTS = rule('when = "$.error", then = "failed"'), rule('when = "$.code != 0", then = "rejected"')
BY_DONE = PLAIN.replace('"done"', '"true"') + 'reply = { status = "$.done", output = "$.response" }'
BATCH = {"processing_status": "ended", "results_url": LINK}
CASES = [
    # A rule that names no HTTP status or call is believed only where that is safe.
    (FAILS, "read", 200, {"error": "No."}, "failed", "No."),
    (FAILS, "read", 503, {"id": "1", "error": "Busy."}, "CallFailed", "503: Busy."),
    (FAILS, "cancel", 200, {"error": "Too late."}, None, ""),
    (FAILS, "create", 200, {"error": "No."}, "Rejected", "No."),
    (REJECTS, "create", 500, {"code": 5000}, "CallFailed", "5000"),
    (REJECTS, "create", 403, "<html>", "NotSent", "gateway"),
    (REJECTS, "cancel", 200, {"code": 9, "msg": "Too late."}, "Rejected", "Too late. (9)"),
    (PLAIN + 'account_refusals = "no credit"', "create", 200, {"id": "1", "title": "no credit"}, "queued", ""),
    (PLAIN + 'account_refusals = "no credit"', "create", 400, "There is no credit.", "hold_account", "There is"),
    (rule('http = 200, says = "slow", then = "hold_model"'), "create", 200, {"msg": "Slow!"}, "hold_model", "Slow!"),
    (rule('http = 409, then = "uncertain"'), "create", 409, {"detail": "Exists."}, "CallFailed", "Exists."),
    (rule('http = 202, then = "running"'), "read", 202, "", "running", ""),
    (rule('call = "cancel", http = 410, then = "canceled"'), "cancel", 410, "Gone", "canceled", ""),
    (rule('when = "$.progress >= 1", then = "completed"'), "read", 200, '{"progress": 1.0}', "completed", ""),
    (rule("""when = "$.price == '$5'", then = "failed" """), "read", 200, {"price": "$5"}, "failed", "$5"),
    (
        rule('http = 400, then = "failed"') + '\napi_key = "a-key-to-hide"',
        "read",
        400,
        "a-key-to-hide",
        "failed",
        "***",
    ),
    # These have no rules.
    (PLAIN, "read", 503, {"id": "1", "status": "error", "error": "Broke."}, "failed", "Broke."),
    (PLAIN, "read", 503, {"status": "error"}, "CallFailed", "503"),
    (PLAIN, "read", 200, {"status": "pondering"}, None, ""),
    (PLAIN, "cancel", 200, "OK", None, ""),
    # Nothing is silent.
    (PLAIN, "read", 200, {"state": "LOST"}, "CallFailed", "LOST"),
    (PLAIN, "read", 200, "Try later", "CallFailed", "Try later"),
    (PLAIN, "read", 200, {"status": "error", "why": "Too dark."}, "failed", "Too dark."),
    (BY_DONE, "read", 200, {"done": True, "error": {"message": "Blocked."}}, "failed", "Blocked."),
    (PLAIN + 'reply.files = "$.urls"', "read", 200, {"status": "done", "urls": []}, "failed", "finds no file"),
    (PLAIN + 'reply.files = "$.urls"', "read", 200, {"status": "done", "urls": "soon"}, "failed", "soon"),
    (PLAIN + 'reply.files = "$.urls"', "create", 200, {"id": "1", "status": "done"}, "running", ""),
    # The presets, and an account's own rule ahead of a preset's.
    (
        preset("gemini"),
        "create",
        400,
        {"error": {"message": "API key not valid: a-key-to-hide"}},
        "hold_account",
        "***",
    ),
    (preset("gemini"), "create", 429, {"error": {"message": "Please retry in 7.5s."}}, "hold_model", "Wait 7.5"),
    (preset("gemini"), "read", 403, {"error": {"message": "No permission, or it may not exist."}}, "NoSuchJob", ""),
    (
        preset("gemini") + 'rules = [{ when = "$.odd", then = "queued" }]',
        "read",
        200,
        {"odd": 1, "name": "1"},
        "queued",
        "",
    ),
    (preset("gemini") + 'rules = [{ when = "$.odd", then = "queued" }]', "read", 200, {"name": "1"}, "running", ""),
    (preset("kling"), "create", 200, {"code": 1102, "message": "No balance"}, "hold_account", "No balance"),
    (preset("kling"), "create", 200, {"code": 1303, "message": "Too many"}, "hold_model", "Too many"),
    (preset("kling"), "create", 200, {"code": 1301, "message": "Policy"}, "Rejected", "Policy"),
    (preset("kling"), "create", 200, {"code": 5000, "message": "Oops"}, "CallFailed", "Oops"),
    (preset("anthropic"), "read", 200, BATCH | {"request_counts": {"succeeded": 1, "expired": 9}}, "completed", ""),
    (preset("anthropic"), "read", 200, BATCH | {"request_counts": {"succeeded": 0, "errored": 2}}, "failed", "errored"),
    (preset("bfl"), "read", 200, {"id": "1", "status": "Task not found"}, "NoSuchJob", "Task not found"),
    (preset("bfl"), "read", 200, {"id": "1", "status": "Failed"}, "failed", "Failed"),
    (
        preset("runway"),
        "create",
        400,
        {"error": "You do not have enough credits to run this task."},
        "hold_account",
        "",
    ),
    (preset("runway"), "read", 200, {"id": "1", "status": "SUCCEEDED", "output": []}, "failed", "finds no file"),
]


@pytest.mark.parametrize(("text", "call", "http", "body", "meaning", "words"), CASES, ids=range(len(CASES)))
async def test_a_replys_meaning(tmp_path, text, call, http, body, meaning, words):
    async with described(tmp_path, text, answering((http, body))) as (adapter, _):
        found, said = await meaning_of(adapter, call)
    assert found == meaning and words in said, said


@pytest.mark.parametrize(
    ("http", "body", "meaning"),
    [
        (200, {"text": "Hi"}, "completed"),
        (425, "", "running"),
        (422, {"error": "No."}, "failed"),
        (503, "", "CallFailed"),
    ],
)
async def test_the_result_call_can_overrule_a_success(tmp_path, http, body, meaning):
    text = f"""{PLAIN}
        result = {{ call = "GET /jobs/{{id}}/result", url = "$.next" }}
        rules = [
            {{ call = "result", http = 425, then = "running" }},
            {{ call = "result", http = 422, then = "failed" }},
        ]"""
    status = {"status": "done"}
    async with described(tmp_path, text, answering((200, status), (http, body))) as (adapter, server):
        status["next"] = f"{server.other_url}/elsewhere"
        assert (await meaning_of(adapter, "read"))[0] == meaning
    assert [path for path, _, _ in server.requests] == ["/jobs/1", "/jobs/1/result"]


async def test_an_accounts_refusals_hold_for_its_actions(tmp_path):
    text = """
        kind = "http"
        rules = [{ when = "$.code == 1", then = "rejected" }]
        actions.m = { create = "POST /jobs", status = "GET /jobs/{id}", states.completed = "done" }"""
    async with described(tmp_path, text, answering((200, {"code": 1}))) as (adapter, _):
        assert (await meaning_of(adapter, "create"))[0] == "Rejected"


@pytest.mark.parametrize(
    ("text", "body", "usage", "cost", "files"),
    [
        (preset("runway"), {"status": "SUCCEEDED", "output": [LINK], "cost": {"credits": 8}}, '{"credits":8}', None, 1),
        (preset("bfl"), {"status": "Ready", "result": {"sample": LINK, "draft_cache": LINK}}, None, None, 2),
        (
            PLAIN + 'reply.usage = ["$.a", "$.b", "$.c"]',
            {"a": "1.50", "b": {"x": 2}, "c": None},
            '{"a":1.50,"x":2}',
            None,
            0,
        ),
        (PLAIN + 'reply.cost = "$.usd"', {"usd": 0.015}, None, "0.015", 0),
        (PLAIN + 'reply.cost = "$.usd"', {"usd": "-1"}, None, None, 0),
        (PLAIN + "reply.files = []", {"audio_url": LINK}, None, None, 0),
    ],
    ids=range(6),
)
async def test_usage_cost_and_files(tmp_path, text, body, usage, cost, files):
    async with described(tmp_path, text, answering((200, {"status": "done"} | body))) as (adapter, _):
        seen = (await adapter.read(JOB)).observation
        found = adapter.files("m", json.loads(seen.output))
    assert (seen.state, seen.metrics, seen.cost, len(found)) == ("completed", usage, cost, files)


async def test_logs_and_progress_show_and_neither_logs_nor_input_outlive_a_redaction(tmp_path):
    text = PLAIN + 'reply = { logs = "$.log[*].line", progress = "$.percent", progress_max = 100, input = "$.sent" }'
    body = {"log": [{"line": "step 1"}, {"line": "step 2"}], "percent": 40, "sent": {"prompt": "private"}}
    replies = answering((200, body | {"status": "busy"}), (200, body | {"status": "error"}))
    async with described(tmp_path, text, replies) as (adapter, _):
        live, failed = await adapter.live(JOB), await adapter.read(JOB)
    assert (live.logs, live.progress, failed.observation.logs) == ("step 1\nstep 2", 0.4, "step 1\nstep 2")
    kept = adapter.redact(failed.payload).decode() + failed.observation.error
    assert "private" not in kept and "step 1" not in kept


@pytest.mark.parametrize("id", ["a/../b", "/a", "a//b", "a/."])
def test_an_id_that_keeps_its_slashes_cannot_leave_its_place(id):
    with pytest.raises(Refusal):
        method_and_path(Call(call="GET /{+id}"), {"id": id})
    assert method_and_path(Call(call="GET /{+id}"), {"id": "a/b?c"})[1] == "/a/b%3Fc"


@pytest.mark.parametrize("id", ["job_0-1", "own-job_0-1"])
async def test_a_job_whose_id_repeats_our_reference_is_asked_for_by_its_whole_id(tmp_path, id):
    text = """kind = "http"
        create = { call = "POST /jobs", extra = { id = "{reference}" } }
        status = "GET /jobs/{id}"
        cancel = "DELETE /jobs/{id}"
        states = { running = "busy", completed = "done" }"""
    job = ProviderJob(id, "m", reference="job_0-1")
    async with described(tmp_path, text, answering((200, {"status": "busy"}), (200, {}))) as (adapter, server):
        assert (await adapter.read(job)).observation.state == "running"
        await adapter.cancel(job)
    assert [path for path, *_ in server.requests] == [f"/jobs/{id}"] * 2
