"""What each provider reports beside a result: its usage, and a failed job's logs."""

import orjson
import pytest

from jobrelay.adapters.fal import FalAdapter
from jobrelay.adapters.payloads import LOGS_CHARS_MAX
from jobrelay.adapters.replicate import ReplicateAdapter
from jobrelay.client import calls
from jobrelay.net.tokens import WebhookTokens
from jobrelay.schemas.names import new_id
from jobrelay.sim.cog import CogSim
from jobrelay.sim.fal import FalSim
from jobrelay.sim.faults import HANG_UP
from jobrelay.sim.openai import OpenAIBatchSim, OpenAISim
from jobrelay.sim.replicate import ReplicateSim
from jobrelay.sim.runpod import RunpodSim
from tests.support.accounts import UNHURRIED, add_trial, bystander
from tests.support.values import settings_with
from tests.support.waiting import each_at_once

PRICES = """
[providers.metered_fal.prices]
"*" = { per_unit = { "$.usage.billable_units" = 0.025 } }
[providers.runpod_times.prices]
"*" = { per_second = 1 }
"""


async def replicate_logs(relay, it):
    failed = await it.fails(await it.submit({"status": "failed", "logs_bytes": 400_000}), "provider_failed")
    assert failed.logs == "…" + it.sim.jobs[failed.provider_job_id].logs[1 - LOGS_CHARS_MAX :]
    shown = (await relay.http.get(f"/replicate/v1/predictions/{failed.job_id}")).json()
    assert shown["logs"] == failed.logs and (await it.completes(await it.submit())).logs is None
    await relay.client.send(calls.erase_job(failed.job_id))
    assert await relay.sql("SELECT logs FROM jobs WHERE job_id = %s", failed.job_id) == [(None,)]

    hung, provider_job_id = await it.held()
    await it.sim.start(provider_job_id)
    await relay.sql("UPDATE jobs SET deadline_at = now() WHERE job_id = %s", hung.job_id)
    assert (await it.fails(hung, "deadline_exceeded", polling=True)).logs.startswith("Simulated step")


async def cog_logs(relay, it):
    failed = await it.fails(await it.submit({"status": "failed"}), "provider_failed")
    assert failed.logs.startswith("Simulated step") and failed.usage["predict_time"] > 0


async def runpod_times(relay, it):
    failed = await it.fails(await it.submit({"status": "failed"}), "provider_failed")
    assert failed.logs.startswith("Traceback") and set(failed.usage) == {"executionTime", "delayTime"}
    assert float(failed.cost.amount) == failed.usage["executionTime"] / 1000 > 0


async def plain_fal(relay, it):
    job, provider_job_id = await it.held()
    await it.sim.finish(provider_job_id)
    assert (await it.completes(job)).usage is None and it.call_times("read") == []
    assert (await it.fails(await it.submit({"status": "failed"}), "provider_failed")).logs.startswith("Simulated step")
    it.faults.missing_webhook = 1
    polled = await it.fails(await it.submit({"status": "failed"}), "provider_failed", polling=True)
    assert polled.logs.startswith("Simulated step")
    assert (await it.completes(await it.submit({"files": 3}), polling=True)).usage["billable_units"] == 3


async def metered_fal(relay, it):
    it.faults.fail_next = {"read": [503]}
    job = await it.completes(await it.submit({"metrics": {"billable_units": 0.92}}))
    assert (job.usage["billable_units"], job.cost.amount) == (0.92, "0.023")
    it.faults.read_5xx = 1
    unread = await it.completes(await it.submit())
    assert (unread.usage, unread.cost) == (None, None)
    assert (await it.fails(await it.submit({"status": "failed"}), "provider_failed")).logs is None


async def private_fal(relay, it):
    for it.faults.private_files in ("forbid", "hide"):
        await it.completes(await it.submit({"files": 3}))
    assert {status for _, kind, status in it.sim.calls if kind == "download"} == {200, 403, 404}


async def openai_tokens(relay, it):
    include = ["code_interpreter_call.outputs", "reasoning.encrypted_content"]
    it.sim.job_input = lambda script: OpenAISim.job_input(it.sim, script) | {"include": include}
    for it.faults.fail_next in ({}, {"create": [HANG_UP]}):
        job = await it.completes(await it.submit({"metrics": {"output_tokens": 7}}))
        assert job.output[0]["outputs"] == [{"type": "logs", "logs": "42"}] and job.usage["output_tokens"] == 7
    cited = await it.completes(await it.submit({"shape": "cited", "gone": [0]}))
    assert cited.output[1]["content"][0]["text"] and cited.files_lost[0].code == "output_expired"


async def batch_tokens(relay, it):
    assert (await it.completes(await it.submit())).usage["total_tokens"] == 84
    assert (await it.fails(await it.submit({"status": "expired"}), "provider_failed")).usage["total_tokens"] == 42


async def test_usage_and_last_logs_reach_the_job(idle_relay):
    relay = idle_relay
    simulators = {replicate_logs: ReplicateSim, cog_logs: CogSim, runpod_times: RunpodSim}
    simulators |= {plain_fal: FalSim, metered_fal: FalSim, private_fal: FalSim}
    simulators |= {openai_tokens: OpenAISim, batch_tokens: OpenAIBatchSim}
    trials = {case: await add_trial(relay, case.__name__, simulator()) for case, simulator in simulators.items()}
    relay.use_file(PRICES)
    relay.configure(UNHURRIED)
    await relay.start()
    await each_at_once(lambda case: case(relay, trials[case]), trials)

    job_ids = [job_id for trial in trials.values() for job_id in trial.job_ids]
    announced = {event["subject"]: event["data"] for event in await relay.completions(len(job_ids))}
    assert announced[trials[metered_fal].job_ids[0]]["cost"]["amount"] == "0.023"
    assert announced[trials[cog_logs].job_ids[0]]["logs"].startswith("Simulated step")


async def test_no_other_host_gets_fals_storage_token():
    async with FalSim() as sim, bystander(status=403) as (url, seen):
        adapter = FalAdapter("replicate", settings_with(sim.account()))
        async with adapter.downloads.download(f"{url}/a.png", {}) as response:
            assert response.status == 403
        await adapter.close()
    assert len(seen) == 1 and "Authorization" not in seen[0] and sim.calls == []


@pytest.mark.parametrize("keep_inputs", [True, False])
def test_logs_hold_no_token_of_ours_and_follow_keep_inputs(keep_inputs):
    token = WebhookTokens("a secret").make("replicate", new_id("job"), 1)
    logs = f"{token} \0" + "." * (LOGS_CHARS_MAX - 40)
    settings = settings_with(kafka={"bootstrap_servers": "127.0.0.1:1", "keep_inputs": keep_inputs})
    record = ReplicateAdapter("replicate", settings).parse(orjson.dumps({"id": "a", "status": "failed", "logs": logs}))
    kept = record.observation.logs
    assert ("scrubbed \ufffd." in kept and token[-20:] not in kept) if keep_inputs else kept is None
