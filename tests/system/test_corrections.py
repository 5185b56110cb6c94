"""Replay after an adapter's bug, long after the provider has removed its files."""

import hashlib
import json
import shlex
from collections import Counter

import pytest
from aiohttp import web
from msgspec.structs import replace

from jobrelay.adapters import replicate
from jobrelay.client import ApiError, calls
from tests.support.endpoint import Endpoint
from tests.support.pages import blocks
from tests.support.relay import MODEL, without
from tests.support.waiting import eventually

SETTINGS = f"""
providers.replicate.prices = {{ "{MODEL}" = {{ per_job = 0.01 }} }}

[[routes.first.targets]]
provider = "replicate"
model = "{MODEL}"
output = {{ image = "$[0]" }}
"""
SCRIPTS = [
    {"shape": "file", "names": ["fox.png"]},
    {"files": 3, "presigned": True},
    {"shape": "nested", "files": 2, "logs_bytes": 400_000},
    {"shape": "data_uri", "file_bytes": 500_000},
    {"shape": "text"},
]


def the_guides_commands():
    (block,) = (it for it in blocks("sh") if it.name == "replay#correct-misread-ends")
    return [shlex.split(line, comments=True)[1:] for line in block.text.splitlines()]


async def corrections(relay, *options):
    done = await relay.command("replay", "--correct", "--apply", "--json", *options)
    made = [it for it in map(json.loads, done.stdout.splitlines()) if it["kind"] == "correction"]
    return {it["job_id"]: await relay.client.wait(it["corrected_by"], 60) for it in made}


async def served(relay, job):
    answers = [(await relay.http.get(asset.url)).raise_for_status() for asset in job.output_assets]
    return [hashlib.sha256(answer.content).hexdigest() for answer in answers]


async def only_the_files_of(relay, jobs):
    async def is_swept():
        return await relay.objects() == sorted(asset.key for job in jobs for asset in job.output_assets)

    await eventually(is_swept)


async def misread(relay, monkeypatch, script=None, **options):
    with monkeypatch.context() as broken:
        broken.setitem(replicate.STATES, "succeeded", "failed")
        return await relay.run(script, **options)


async def test_the_guide_corrects_every_misread_job_from_our_own_files(idle_relay, s3_server, monkeypatch):
    async def accept(request):
        return web.Response()

    relay, sim = idle_relay, idle_relay.sim
    await relay.use_s3(s3_server)
    relay.use_file(SETTINGS)
    relay.configure({"callbacks.private_hosts": "127.0.0.1"})
    await relay.start()
    async with Endpoint(accept) as application:
        options = {"callback_url": application.url, "user": "ann", "group": "orders"}
        requests = [
            calls.submit("replicate", MODEL, {"sim": script}, key=f"order-{number}", **options)
            for number, script in enumerate(SCRIPTS)
        ]
        requests.append(calls.submit_to_route("first", {"sim": {"files": 2}}, key="six", **options))
        sound = [await relay.run(), await relay.run({"status": "failed"})]
        with monkeypatch.context() as broken:
            broken.setitem(replicate.STATES, "succeeded", "failed")
            wrong = await relay.all_ended([await relay.client.send(request) for request in requests])
        assert [job.state for job in wrong] == ["failed"] * 6
        await relay.completions(8)
        # Neither a spent budget nor a closed group stops a correction.
        await relay.client.send(calls.set_budget("ann", 0))
        await relay.client.send(calls.close_group("orders"))
        for provider_job_id in sim.jobs:
            sim.expire(provider_job_id)
        asked = len(sim.calls), [job.downloads for job in sim.jobs.values()]

        preview, apply = the_guides_commands()
        listed = (await relay.command(*preview)).stdout.splitlines()
        assert [line.split()[:2] for line in listed] == sorted(["correction", job.job_id] for job in wrong)
        assert all("would be corrected from failed to completed" in line for line in listed)
        assert await relay.all_ended(wrong) == wrong and await relay.reviews() == []
        assert "Differences: correction 6." in (await relay.command(*apply)).stderr
        assert "Differences: none." in (await relay.command(*apply)).stderr

        # The topic, the callbacks, the keys and the originals all lead to the same six jobs.
        events = [it for it in await relay.completions(14) if it["data"]["corrects"]]
        told = {it["data"]["corrects"]: it["subject"] for it in events}
        assert Counter(it["type"] for it in events) == {"jobrelay.job.completed": 6}
        await eventually(lambda: len({body for *_, body in application.requests}) == 12)
        called = [json.loads(body)["data"] for *_, body in application.requests]
        assert {it["corrects"]: it["job_id"] for it in called if it["corrects"]} == told
    corrected = [await relay.client.send(request) for request in requests]
    assert {job.corrects: job.job_id for job in corrected} == told
    billed = replace(wrong[0].cost, amount="0.01")  # The provider had succeeded, so each original is billed after all.
    assert await relay.all_ended(wrong) == [replace(job, corrected_by=told[job.job_id], cost=billed) for job in wrong]
    assert await relay.client.send(calls.steer(wrong[0].job_id, "retry")) == corrected[0]

    for job, original in zip(corrected, wrong, strict=True):
        assert (await served(relay, job), job.files_lost) == (sim.jobs[job.provider_job_id].file_sha256s, ())
        assert [it.name for it in job.output_assets] == [it.name for it in original.output_assets]
        assert job.cost.amount == "0"
    assert corrected[-1].output == {"image": corrected[-1].output_assets[0].url}
    assert (len(sim.calls), [job.downloads for job in sim.jobs.values()]) == asked and len(sim.bills) == 8
    await relay.assert_promises([*sound, *wrong, *corrected])
    assert await relay.reviews() == []

    # A request erases both jobs, whichever it names. Retention erases each in its own time.
    for job in (wrong[0], corrected[1]):
        assert (await relay.client.send(calls.erase_job(job.job_id))).jobs_erased == 2
    await relay.sql("UPDATE jobs SET finished_at = now() - interval '400 days' WHERE job_id = %s", wrong[2].job_id)
    await relay.restart({"retention.jobs_days": 30})
    await only_the_files_of(relay, [*sound, *wrong[3:], *corrected[2:]])
    assert await relay.client.send(requests[2]) == corrected[2]
    assert await served(relay, corrected[2]) == sim.jobs[corrected[2].provider_job_id].file_sha256s
    with pytest.raises(ApiError, match="erased"):
        await relay.client.send(requests[0])
    assert "Differences: none." in (await relay.command(*apply)).stderr
    assert json.loads((await relay.command("audit", "--deep", "--json")).stdout)["summary"]["breaches"] == 0


async def test_each_kind_of_misreading_gets_the_right_result(idle_relay, monkeypatch):
    relay, sim = idle_relay, idle_relay.sim
    await relay.start(without("poller"))
    parse = replicate.parse_prediction

    def only_the_last_file(payload):
        record = parse(payload)
        output = record.observation.output and json.dumps(json.loads(record.observation.output)[-1:])
        return replace(record, observation=replace(record.observation, output=output))

    with monkeypatch.context() as broken:
        broken.setattr(replicate, "parse_prediction", only_the_last_file)
        cut, cut_and_expired = await relay.run({"files": 2}), await relay.run({"files": 2})
    with monkeypatch.context() as broken:
        broken.setitem(replicate.STATES, "failed", "completed")
        no_success = await relay.run({"status": "failed", "files": 1}, source={"id": "doc", "version": 1})
    with monkeypatch.context() as broken:
        broken.setitem(replicate.STATES, "processing", "failed")
        too_early = await relay.run({"hold": True, "shape": "text"})
    await sim.finish()
    await relay.review("conflicting_ends")
    damaged, dismissed = await misread(relay, monkeypatch, {"files": 2}), await misread(relay, monkeypatch)
    step = await relay.ended(await relay.submit(after=damaged.job_id))
    (relay.folder / "store" / damaged.output_assets[0].key).write_bytes(b"other bytes")
    (relay.folder / "store" / damaged.output_assets[1].key).unlink()
    for job in (cut_and_expired, no_success, too_early):
        sim.expire(job.provider_job_id)

    dry_run = await relay.command("replay")
    assert dry_run.stdout.count("a review would open (replay_differs)") == 6 and "opened" not in dry_run.stdout
    assert (await relay.command("replay", "--apply")).stdout.count(" opened (replay_differs)") == 6
    assert "not corrected: 6." in (await relay.command("replay")).stderr
    await relay.resolve(next(it for it in await relay.reviews() if it.job_id == dismissed.job_id), "dismiss")
    made = await corrections(relay)

    def files_of(job):
        return sim.jobs[job.provider_job_id].file_sha256s

    assert made.keys() == {job.job_id for job in (cut, cut_and_expired, no_success, too_early, damaged)}
    assert await served(relay, made[cut.job_id]) == files_of(cut)
    assert sim.jobs[cut.provider_job_id].whole_downloads == {0: 1, 1: 1}
    rest = made[cut_and_expired.job_id]
    assert await served(relay, rest) == files_of(rest)[1:] and rest.output == [None, rest.output_assets[0].url]
    assert [file.path for file in rest.files_lost] == ["$[0]"]
    assert (made[too_early.job_id].state, type(made[too_early.job_id].output)) == ("completed", str)
    assert await served(relay, made[damaged.job_id]) == files_of(damaged)
    assert await relay.reviews() == []

    # A success that was none is no longer its source's result, and can be retried.
    assert made[no_success.job_id].state == "failed"
    with pytest.raises(ApiError, match="has no result"):
        await relay.client.send(calls.current("doc"))
    retry = await relay.client.send(calls.steer(no_success.job_id, "retry"))
    assert retry.retry_of == made[no_success.job_id].job_id
    # A step that failed with its earlier job is retried after the correction.
    assert step.error.code == "earlier_job_failed"
    again = await relay.ended(await relay.client.send(calls.steer(step.job_id, "retry")))
    assert (again.state, again.after) == ("completed", made[damaged.job_id].job_id)


async def test_retention_waits_for_a_corrections_copy_and_recovery_restores_the_link(relay, monkeypatch):
    wrong, aged = await misread(relay, monkeypatch), await misread(relay, monkeypatch)
    relay.sim.expire(wrong.provider_job_id)
    await relay.stop_all()
    await relay.command("replay", "--correct", "--apply", "--job", wrong.job_id)
    await relay.sql("UPDATE jobs SET finished_at = now() - interval '400 days' WHERE finished_at IS NOT NULL")
    relay.configure({"retention.jobs_days": 30})
    await relay.start(without("finalizer"))
    await relay.when(aged, lambda it: it.erased_at)
    waiting = await relay.client.get(wrong.job_id)
    assert waiting.erased_at is None
    await relay.restart({"retention.jobs_days": None})
    corrected = await relay.client.wait(waiting.corrected_by, 60)
    assert await served(relay, corrected) == relay.sim.jobs[wrong.provider_job_id].file_sha256s

    await relay.completions(3)
    await relay.stop_all()
    await relay.sql("TRUNCATE jobs CASCADE")
    await relay.sql("UPDATE publisher SET log_offsets = NULL")
    await relay.command("recover", "--force")
    await relay.start()
    assert (await relay.client.get(wrong.job_id)).corrected_by == corrected.job_id
    assert await relay.reviews() == [] and await corrections(relay) == {}


async def test_a_result_that_only_came_too_late_is_left_to_a_person(relay):
    relay.sim.faults.hanging_cancel = 1  # Otherwise `canceled` may be the first end in the log.
    job = await relay.held()
    await relay.sql("UPDATE jobs SET deadline_at = now()")
    await relay.client.send(calls.steer(job.job_id, "poll"))
    assert (await relay.ended(job)).error.code == "deadline_exceeded"
    await relay.post_webhook({"id": job.provider_job_id, "status": "succeeded", "output": "late"})
    assert await corrections(relay) == {}
    resolution = (await relay.resolve(await relay.review("replay_differs"), "bind")).resolution
    assert (await relay.client.wait(resolution.corrected_job_id, 60)).output == "late"
