import asyncio
import random

from jobrelay.client import calls
from tests.support.relay import MODEL, without

SOURCE = "folder/contract 583.pdf"


def version(number):
    return {"id": SOURCE, "version": number}


async def test_results_that_finish_out_of_order_never_make_an_old_version_current(relay):
    async def current(action=None):
        answer = await relay.http.get(calls.current(SOURCE).path, params={"action": action} if action else {})
        return answer.status_code, answer.json().get("job_id"), answer.json().get("state")

    assert await current() == (404, None, None)
    first = await relay.run(source=version(1))
    thumbnail = await relay.run(source=version(1), action="thumbnail")
    assert await current() == (200, first.job_id, "completed")

    second, third = await relay.held(source=version(2)), await relay.held(source=version(3))
    assert await current() == (404, third.job_id, "running")
    for job in (third, second):
        await relay.sim.finish(job.provider_job_id)
        await relay.ended(job)
        assert await current() == (200, third.job_id, "completed")
    assert await current("thumbnail") == (200, thumbnail.job_id, "completed")

    jobs = await relay.assert_promises([first, thumbnail, second, third])
    assert [job.superseded for job in jobs] == [True, False, True, False]
    announced = {event["subject"]: event["data"]["superseded"] for event in await relay.events()}
    assert (announced[second.job_id], announced[third.job_id]) == (True, False)


async def test_the_derived_key_decides_over_the_header(relay):
    jobs = [await relay.client.submit("replicate", MODEL, {}, source=version(7), key=key) for key in ("a", "b", None)]
    assert {(job.job_id, job.request_key) for job in jobs} == {(jobs[0].job_id, f"{SOURCE}:default:7")}
    same_text = await relay.client.submit("replicate", MODEL, {}, key=jobs[0].request_key)
    assert same_text.job_id != jobs[0].job_id


async def test_versions_that_race_leave_one_to_send_and_the_rest_in_review_unpaid(idle_relay):
    relay = idle_relay
    nodes = [await relay.start(without("submitter")), await relay.start(["api"])]
    clients = [relay.client_with(relay.api_key, node.url) for node in nodes]
    order = random.Random(1).sample(range(20), 20)
    jobs = await asyncio.gather(*(relay.submit(source=version(it), client=clients[it % 2]) for it in order))
    await relay.start(["submitter"])

    assert (await relay.ended(jobs[order.index(19)])).state == "completed"
    reviews = await relay.reviews()
    assert (len(relay.sim.bills), [review.reason for review in reviews]) == (1, ["superseded_unsent"] * 19)

    for review, action in zip(reviews, ["resend", "fail", *["dismiss"] * 17], strict=True):
        await relay.resolve(review, action)
    states = {job.job_id: job.state for job in await relay.assert_promises(jobs)}
    assert [states[review.job_id] for review in reviews] == ["completed", "failed", *["canceled"] * 17]
    assert (await relay.client.send(calls.current(SOURCE))).source.version == 19
