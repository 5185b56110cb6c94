import time

import orjson
from aiohttp import web

from jobrelay.sim.faults import HANG_UP
from jobrelay.sim.openai import OpenAIBatchSim, OpenAISim
from tests.support.accounts import adopted, bystander, logged, run_side_by_side, with_account
from tests.support.waiting import eventually


class Redirecting(OpenAISim):
    files_at = None

    async def _batch_file(self, request):
        if self.files_at:
            return web.Response(status=302, headers={"Location": self.files_at})
        return await super()._batch_file(request)


def as_batches(trial):
    trial.sim.model, trial.sim.job_input = OpenAIBatchSim.model, trial.sim.batch_input


async def foreign_response(relay, sim):
    body = {"model": sim.model, "background": True, **sim.job_input({"immediate": True})}
    return (await relay.http_with(sim.api_key).post(f"{sim.base_url}/responses", json=body)).json()["id"]


async def rows_of(relay, url):
    return [orjson.loads(line) for line in (await relay.http.get(url)).content.splitlines()]


async def s17_an_old_webhook_is_refused_and_a_repeat_is_idle(relay, openai):
    as_batches(openai)
    job = await openai.completes(await openai.submit())
    body = orjson.dumps(openai.sim.webhook_body(openai.sim.jobs[job.provider_job_id], "succeeded"))
    old = openai.sim.webhook_headers(body, time.time() - 600, "wh_1")
    assert (await relay.post_webhook(body, openai.bare_url, old)).status_code == 401
    await openai.drops_late_webhook(job, "succeeded")
    assert len(openai.call_times("download")) == 1
    assert len(await logged(relay, openai)) == 2


async def a_lost_response_is_found_after_its_review_opened(relay, openai):
    openai.faults.fail_next = {"create": [HANG_UP]}
    job = await openai.until(await openai.submit({"hold": True}), "a review", lambda it: it.waiting.on == "review")
    review = await openai.open_review(job)
    assert (review.reason, review.recommended) == ("no_proof", None)
    # Another application of the project ends a response first.
    other = await foreign_response(relay, openai.sim)
    await eventually(lambda: openai.sim.jobs[other].reads)
    await openai.sim.finish()
    job = await openai.ended(job)
    assert job.state == "completed" and job.provider_job_id != other and len(openai.sim.bills) == 2
    assert await openai.open_review(job) is None


async def a_lost_batch_is_found_in_a_list_of_either_order(relay, openai):
    as_batches(openai)
    openai.faults.missing_webhook = 1
    for oldest_first in (False, True):
        openai.faults.update({"list_oldest_first": oldest_first, "fail_next": {"create": [HANG_UP], "upload": [0]}})
        await openai.completes(await openai.submit(), polling=True)


async def no_other_host_gets_the_key_of_a_download(relay, openai):
    await openai.completes(await openai.submit({"shape": "list", "files": 2}))
    assert len(openai.call_times("download")) == 2
    as_batches(openai)
    async with bystander(b'{"custom_id":"row-0"}\n') as (openai.sim.files_at, seen):
        job = await openai.ended(await openai.submit())
    assert await rows_of(relay, job.output["output_file_id"]) == [{"custom_id": "row-0"}]
    assert len(seen) == 1 and openai.sim.api_key not in str(seen)


async def an_expired_or_canceled_batch_keeps_its_finished_rows(relay, openai):
    as_batches(openai)
    expired = await openai.fails(await openai.submit({"status": "expired"}), "provider_failed")
    running, provider_job_id = await openai.held()
    await openai.sim.start(provider_job_id)
    await relay.client.cancel(running.job_id)
    canceled = await openai.ended(running)
    assert "expired" in expired.error.message and canceled.state == "canceled"
    for job in (expired, canceled):
        assert [row["custom_id"] for row in await rows_of(relay, job.output["output_file_id"])] == ["row-0"]
        assert [row["custom_id"] for row in await rows_of(relay, job.output["error_file_id"])] == ["row-1"]


async def a_batch_runs_from_an_uploaded_file(relay, openai):
    path, row = relay.folder / "rows.txt", {"method": "POST", "url": "/v1/responses", "body": {"model": "gpt"}}
    path.write_bytes(b"".join(orjson.dumps({"custom_id": f"row-{n}", **row}) + b"\n" for n in range(3)))
    asset = await relay.client.upload(path)
    openai.sim.model = "batch"
    openai.sim.job_input = lambda _: {"endpoint": "/v1/responses", "input_file": {"$asset": asset.asset_id}}
    job = await openai.completes(await openai.submit())
    [uploaded] = openai.sim.uploads.values()
    assert uploaded.data == path.read_bytes() and uploaded.name.endswith(".jsonl")
    assert len(await rows_of(relay, job.output["output_file_id"])) == job.output["request_counts"]["completed"] == 3


async def a_cited_url_is_not_downloaded(relay, openai):
    async with bystander() as (url, seen):
        content = [{"type": "output_text", "text": url, "annotations": [{"type": "url_citation", "url": url}]}]
        output = [{"type": "message", "content": content}]
        job = await openai.completes(await openai.submit({"output": output}))
    assert (job.output, job.output_assets, seen) == (output, [], [])


@with_account(adopt_into="default")
async def another_applications_response_is_adopted(relay, openai):
    await foreign_response(relay, openai.sim)
    assert (await openai.completes(await adopted(relay, openai))).output_assets


async def test_batches_and_responses(idle_relay):
    await run_side_by_side(
        idle_relay,
        Redirecting,
        s17_an_old_webhook_is_refused_and_a_repeat_is_idle,
        a_lost_response_is_found_after_its_review_opened,
        a_lost_batch_is_found_in_a_list_of_either_order,
        no_other_host_gets_the_key_of_a_download,
        an_expired_or_canceled_batch_keeps_its_finished_rows,
        a_batch_runs_from_an_uploaded_file,
        a_cited_url_is_not_downloaded,
        another_applications_response_is_adopted,
    )
