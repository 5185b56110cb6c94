import asyncio
from collections import Counter

import orjson
import pytest

from jobrelay.client import ApiError, calls
from jobrelay.operations.setup import prepare_servers
from jobrelay.sim.fal import FalSim
from tests.support.waiting import each_at_once, eventually

REPLICATE = """
provider = "replicate"
model = "acme/painter"
"""
FAL = """
provider = "fal"
model = "fal-ai/flux/schnell"
input = { num_images = "$.num_outputs", image_size = "square" }
drop = ["go_fast"]
output = "$.images[*].url"
"""


async def with_routes(relay, text):
    fal = await relay.add_account("fal", FalSim())
    relay.use_file(text)
    await prepare_servers(relay.settings)
    await relay.start()
    return fal


async def run(relay, route, key, script=None, **options):
    job_input = {"prompt": key, "num_outputs": 1, "go_fast": True, "seed": 2**70, "sim": script or {}}
    return await relay.ended(await relay.client.submit_to_route(route, job_input, key=key, **options))


async def bills(relay, sim):
    return (await relay.http.get(f"{sim.url}/_sim/report")).json()["bills"]


def weighted(replicate, fal):
    return f"""
        [routes.paint]
        completions_topic = "{{topic}}"
        [[routes.paint.targets]] {REPLICATE} weight = {replicate}
        [[routes.paint.targets]] {FAL} weight = {fal}
    """


async def test_weights_share_jobs_in_one_shape_and_a_key_keeps_its_job(idle_relay):
    relay, topic = idle_relay, f"{idle_relay.name}.painted"
    fal = await with_routes(relay, weighted(3, 1).replace("{topic}", topic))
    keys = [f"key-{number}" for number in range(80)]
    jobs = await each_at_once(lambda key: run(relay, "paint", key), keys, 40)

    counts = Counter(job.provider for job in jobs)
    assert 10 <= counts["fal"] <= 30 and counts["fal"] == len(await bills(relay, fal))
    assert all(job.output == [job.output_assets[0].url] and job.route == "paint" for job in jobs)
    sent = (await bills(relay, fal))[0]["input"]
    assert sent == {"prompt": sent["prompt"], "num_images": 1, "image_size": "square", "seed": 2**70, "sim": {}}

    async def announced():
        return len(await relay.records("painted")) == len(keys)

    await eventually(announced)
    assert await relay.records("completions") == []

    passed = await relay.command("compare", "--json", "--jobs-min", 10, "--latency-ratio-max", 100)
    arms = orjson.loads(passed.stdout)["arms"]
    assert [(arm["provider"], arm["jobs"], arm["file_types"]) for arm in arms] == [
        (name, count, ["image/png"]) for name, count in counts.most_common()
    ]

    # A job that is open while its target leaves the settings keeps that target's mapping.
    on_fal = next(job for job in jobs if job.provider == "fal")
    held = await asyncio.gather(
        *(relay.client.submit_to_route("paint", {"sim": {"hold": True}, "n": n}, key=f"held-{n}") for n in range(20))
    )
    held = await relay.when(next(job for job in held if job.provider == "fal"), lambda now: now.provider_job_id)
    relay.use_file(f"[[routes.paint.targets]] {REPLICATE}")
    await relay.restart()
    await fal.finish(held.provider_job_id)
    held = await relay.ended(held)
    assert held.output == [held.output_assets[0].url]
    assert (await run(relay, "paint", on_fal.request_key)).job_id == on_fal.job_id
    with pytest.raises(ApiError, match="No route named"):
        await run(relay, "unknown", "other")


async def test_a_fallback_is_used_only_after_a_refusal_that_created_nothing(idle_relay):
    relay = idle_relay
    fal = await with_routes(
        relay, f"[[routes.paint.targets]] {REPLICATE} [[routes.paint.targets]] {FAL} fallback = true"
    )
    assert (await run(relay, "paint", "plain")).provider == "replicate"
    failed = await run(relay, "paint", "paid and failed", {"status": "failed"})
    assert (failed.provider, failed.state) == ("replicate", "failed")

    relay.sim.faults.fail_next = {"create": [503]}
    doubtful = await relay.client.submit_to_route("paint", {"prompt": "unknown outcome"}, key="doubtful")
    assert (await relay.review("no_proof")).job_id == doubtful.job_id
    assert await bills(relay, fal) == []

    relay.sim.faults.fail_next = {"create": [422]}
    refused = await run(relay, "paint", "refused")
    assert (refused.provider, refused.state, refused.output) == ("fal", "completed", [refused.output_assets[0].url])

    relay.sim.faults.account_status = 402
    await run(relay, "paint", "first without credit")
    queued = await each_at_once(lambda n: run(relay, "paint", f"behind the hold {n}"), range(10))
    assert {(job.provider, job.state) for job in queued} == {("fal", "completed")}
    assert (len(await bills(relay, relay.sim)), len(await bills(relay, fal))) == (2, 12)


async def test_shadows_are_capped_compared_and_never_announced(idle_relay):
    relay = idle_relay
    fal = await with_routes(
        relay, f"[[routes.paint.targets]] {REPLICATE} [routes.paint.shadow] {FAL} share = 1 \n jobs_per_day_max = 6"
    )

    async def shadows():
        return await relay.all_ended([job async for job in relay.client.each(calls.jobs(shadows=True))])

    jobs = [await run(relay, "paint", "not marked")]
    newer = await run(relay, "paint", "newer", source={"id": "old", "version": 2})
    stale = await relay.client.submit_to_route("paint", {}, shadow_safe=True, source={"id": "old", "version": 1})
    assert stale.superseded and await shadows() == []
    await relay.client.cancel(stale.job_id)
    jobs.append(await run(relay, "paint", "versioned", shadow_safe=True, source={"id": "doc", "version": 1}))
    jobs += await each_at_once(lambda n: run(relay, "paint", f"marked {n}", shadow_safe=True), range(9))
    twins = await shadows()
    assert len(twins) == len(await bills(relay, fal)) == 6
    assert {twin.shadow_of for twin in twins} < {job.job_id for job in jobs}
    assert (await relay.client.send(calls.current("doc"))).job_id == jobs[1].job_id
    jobs += [newer, stale]
    assert len([job async for job in relay.client.each(calls.jobs())]) == len(jobs)

    lenient = ("compare", "--json", "--jobs-min", 5, "--latency-ratio-max", 1000)
    [pairs] = orjson.loads((await relay.command(*lenient)).stdout)["shadows"]
    assert (pairs["shadow"]["jobs"], pairs["states_agree"], pairs["file_types_agree"]) == (6, 1, 1)

    await relay.sql("UPDATE shadow_budgets SET day = day - 1")
    fal.faults.fail_next = {"create": [422]}
    jobs.append(await run(relay, "paint", "the next day", shadow_safe=True))
    assert Counter(twin.state for twin in await shadows()) == {"completed": 6, "failed": 1}
    report, audit = await asyncio.gather(relay.command("compare", "--jobs-min", 5, expect=1), relay.command("audit"))
    assert "agrees on end states in 85.7% of pairs" in report.stdout and "No promise is broken" in audit.stderr
    assert sorted(it["subject"] for it in await relay.completions(len(jobs))) == sorted(job.job_id for job in jobs)

    receipt = await relay.client.send(calls.erase_job(jobs[1].job_id))
    assert (receipt.jobs_erased, receipt.files_erased) == (2, 2)
