"""The standard job as a Restate workflow that waits on a durable promise."""

from contextlib import suppress

import orjson
import restate
from restate.serde import BytesSerde

from bench.peers import steps
from bench.peers.settings import calm_the_collector
from bench.peers.signatures import is_signed

job = restate.Workflow("Job")


@job.main(input_serde=BytesSerde())
async def run(ctx: restate.WorkflowContext, body: bytes) -> None:
    key = ctx.key()
    provider_job_id = await ctx.run_typed("create", steps.create, key=key, request=orjson.loads(body))
    url = await ctx.promise("output", type_hint=str).value()
    await ctx.run_typed("copy", steps.copy_and_announce, key=key, provider_job_id=provider_job_id, file_url=url)


@job.handler(input_serde=BytesSerde())
async def webhook(ctx: restate.WorkflowSharedContext, body: bytes) -> None:
    if not is_signed(ctx.request().headers, body):
        raise restate.TerminalError("The signature does not match.", 401)
    prediction = orjson.loads(body)
    if prediction["status"] in steps.ENDS:
        with suppress(restate.TerminalError):  # A repeat finds the promise resolved.
            await ctx.promise("output", type_hint=str).resolve(prediction["output"][0])


app = restate.app([job])
calm_the_collector()
