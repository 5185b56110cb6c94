import asyncio
import json

from aiohttp import web

from jobrelay.client import calls
from tests.support.endpoint import Endpoint
from tests.support.relay import MODEL
from tests.support.waiting import eventually

SUBMIT = ("jobs", "submit", "--provider", "replicate", "--model", MODEL)


def lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


async def test_keys_are_made_listed_and_revoked(relay):
    assert "up to date" in (await relay.command("migrate")).stderr
    (key,) = (await relay.command("keys", "create", "--tenant", "alice")).stdout.splitlines()
    as_alice = relay.http_with(key)
    assert (await as_alice.get("/v1/jobs")).status_code == 200

    listing = await relay.command("keys", "list", "--json")
    assert key not in listing.stdout and [it["role"] for it in lines(listing)] == ["operator", "tenant"]
    await relay.command("keys", "revoke", lines(listing)[1]["key_id"])

    async def refused():
        return (await as_alice.get("/v1/jobs")).status_code == 401

    await eventually(refused)
    assert "keys list" in (await relay.command("keys", "revoke", "key_x", expect=1)).stderr
    assert "tenant's name" in (await relay.command("keys", "create", "--tenant", "../x", expect=1)).stderr


async def test_submit_show_list_and_tail(relay):
    relay.sim.faults.duplicate_webhook = 1
    script = '{"seed": 12345678901234567890123, "sim": {"hold": true}}'
    submitting = asyncio.create_task(relay.command(*SUBMIT, "--input", script, "--source", "a@b@7", "--wait", "--json"))
    await eventually(lambda: relay.sql("SELECT FROM jobs WHERE state = 'running' AND duplicates = 1"))
    await relay.sim.finish()
    await eventually(lambda: relay.sql("SELECT FROM jobs WHERE duplicates = 2"))
    (job,) = lines(await submitting)
    assert (job["state"], job["source"]) == ("completed", {"id": "a@b", "version": 7})
    assert relay.sim.bills[0][1]["seed"] == 12345678901234567890123

    shown = (await relay.command("jobs", "show", job["provider_job_id"])).stdout
    for text in (job["job_id"], "2 dropped", "completed  webhook", job["output_assets"][0]["sha256"]):
        assert text in shown
    assert job["job_id"] in (await relay.command("jobs", "list", "--state", "completed", "--since", "1h")).stdout
    assert job["job_id"] not in (await relay.command("jobs", "list", "--until", "1h")).stdout
    await relay.completions()
    assert [event["data"] for event in lines(await relay.command("tail", "--no-follow", "--json"))] == [job]


async def test_mistakes_get_one_clear_line(relay):
    for arguments, cause in [
        ((*SUBMIT, "--input", "{}"), "--key or --source"),
        ((*SUBMIT, "--input", "{oops", "--key", "k"), "--input is not valid JSON"),
        ((*SUBMIT, "--input", "{}", "--key", "clé"), "printable ASCII"),
        (("jobs", "show", "../nope"), "No job has the id"),
        (("serve", "--roles", "api,reciever"), "no role 'reciever'"),
        (("serve", "--port", relay.port), "Cannot listen"),
    ]:
        assert cause in (await relay.command(*arguments, expect=1)).stderr
    relay.configure({"kafka.topic_prefx": "x"})
    assert "Did you mean topic_prefix?" in (await relay.command("serve", expect=1)).stderr


async def test_a_providers_text_cannot_steer_the_terminal(relay):
    job = await relay.run({"reject": "[red]bad\x1b[2J\nline"})
    assert "[red]bad\\x1b[2J\\nline" in (await relay.command("jobs", "show", job.job_id)).stdout


async def test_pause_cancel_retry_and_poll(relay):
    await relay.command("providers", "pause", "replicate")
    job = await relay.submit({"hold": True})
    assert "paused by key_" in (await relay.command("jobs", "show", job.job_id)).stdout
    (account,) = lines(await relay.command("providers", "list", "--json"))
    assert (account["status"], account["jobs_unsent"], relay.sim.bills) == ("paused", 1, [])

    await relay.command("jobs", "cancel", job.job_id, "--wait")
    (retry,) = lines(await relay.command("jobs", "retry", job.job_id, "--json"))
    await relay.command("providers", "resume", "replicate")
    await eventually(lambda: relay.sim.deliveries)
    await relay.sim.finish(webhook=False)
    assert lines(await relay.command("jobs", "poll", retry["job_id"], "--wait", "--json"))[0]["state"] == "completed"


async def test_a_review_is_listed_shown_and_resolved(relay):
    relay.sim.faults.update({"lost_create_reply": 1, "missing_webhook": 1, "echo_webhook": False})
    job = await relay.submit()
    review_id, (billed,) = (await relay.review("no_proof")).review_id, relay.sim.predictions

    assert f"{review_id}  default  no_proof" in (await relay.command("review", "list")).stdout
    assert billed in (await relay.command("review", "show", review_id)).stdout
    decision = ("--action", "bind", "--provider-job-id", billed, "--reason", "seen on the dashboard")
    assert "seen on the dashboard" in (await relay.command("review", "resolve", review_id, *decision)).stdout
    assert (await relay.ended(job)).state == "completed"


async def test_a_job_list_is_safe_to_rerun_and_a_bad_line_submits_nothing(relay):
    good = [json.dumps({"key": number, "input": {"prompt": f"é {number}"}}, ensure_ascii=False) for number in range(40)]
    path = relay.folder / "jobs.jsonl"
    bad = ['{"input": {}}', "{oops", '{"key": 0, "input": {}}', '{"key": "x", "imput": {}}']
    path.write_text("\n".join(good + bad))
    refusal = (await relay.command(*SUBMIT, "--file", path, expect=1)).stderr
    for cause in (
        "line 41: It needs a `key`",
        "line 42: JSON is malformed",
        "line 43: It has the key of line 1",
        "imput",
    ):
        assert cause in refusal
    assert await relay.sql("SELECT FROM jobs") == []

    path.write_text("\n".join(good[:25]))
    await relay.command(*SUBMIT, "--file", path)
    path.write_bytes(("\ufeff" + "\r\n\r\n".join(good) + "\r\n").encode())
    done = await relay.command(*SUBMIT, "--file", path, "--wait", "--json")
    assert "40 lines: 40 completed" in done.stderr and len({job["job_id"] for job in lines(done)}) == 40
    assert sorted(job_input["prompt"] for _, job_input in relay.sim.bills) == sorted(f"é {it}" for it in range(40))

    path.write_text('{"key": 0, "input": {"prompt": "changed"}}\n{"key": "new", "input": {}}')
    done = await relay.command(*SUBMIT, "--file", path, expect=1)
    assert "line 1: This key belongs to" in done.stderr and done.stdout.startswith("2\tjob_")


def job_list(relay, count):
    path = relay.folder / "jobs.jsonl"
    path.write_text("".join(f'{{"key": {number}, "input": {{}}}}\n' for number in range(1, count + 1)))
    return path


async def test_an_erased_job_costs_a_job_list_only_its_line(relay):
    erased = await relay.client.submit("replicate", MODEL, {}, key="3")
    await relay.client.send(calls.erase_job(erased.job_id))
    done = await relay.command(*SUBMIT, "--file", job_list(relay, 100), "--wait", "--json", expect=1)
    assert f"line 3: {erased.job_id} was erased" in done.stderr and "100 lines: 99 completed, 1 refused" in done.stderr
    assert {job["line"] for job in lines(done)} == set(range(1, 101)) - {3}


async def test_a_job_list_says_where_it_stopped_and_reports_every_job_that_it_made(relay):
    answers = {"2": (402, "budget_exceeded"), "4": (422, "invalid_request"), "6": (500, "internal_error")}
    answers["50"] = (401, "key_invalid")

    async def front_door(request):
        key = request.headers.get("Idempotency-Key")
        if key in answers or key is None:
            status, code = answers.get(key, (401, "key_invalid"))
            problem = {"type": "about:blank", "title": "", "status": status, "code": code, "detail": f"It is {code}."}
            return web.json_response(problem, status=status)
        answer = await relay.http.post(request.path, content=await request.read(), headers={"Idempotency-Key": key})
        return web.Response(status=answer.status_code, body=answer.content)

    async with Endpoint(front_door) as door:
        relay.url = door.url
        done = await relay.command(*SUBMIT, "--file", job_list(relay, 300), "--json", expect=1)
        for number, (status, code) in answers.items():
            assert f"{'Stopped at ' * (status == 401)}line {number}: It is {code}." in done.stderr
        made = {int(key) for (key,) in await relay.sql("SELECT request_key FROM jobs")}
        assert {job["line"] for job in lines(done)} == made >= set(range(1, 50)) - {2, 4, 6} and 300 not in made

        (relay.folder / "held.jsonl").write_text('\n{"key": "held", "input": {"sim": {"hold": true}}}')
        done = await relay.command(*SUBMIT, "--file", "held.jsonl", "--wait", expect=1)
        assert "Stopped waiting at line 2, job_" in done.stderr
