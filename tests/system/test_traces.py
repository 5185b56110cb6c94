"""Traces, as an OTLP collector on loopback receives them."""

import asyncio
import subprocess
import sys
from itertools import pairwise

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from jobrelay.schemas.errors import SettingsError
from tests.support.endpoint import Endpoint
from tests.support.metrics import scrape
from tests.support.relay import MODEL
from tests.support.waiting import eventually

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def spans_at(collector):
    requests = [ExportTraceServiceRequest.FromString(body) for _, _, body in collector.requests]
    return [span for it in requests for own in it.resource_spans for scope in own.scope_spans for span in scope.spans]


def attributes(span):
    return {it.key.removeprefix("jobrelay."): it.value.string_value for it in span.attributes}


async def trace_of(collector, job):
    """The job's span, and those within it."""
    (whole,) = await eventually(lambda: [it for it in spans_at(collector) if job.job_id in attributes(it).values()])
    return whole, [span for span in spans_at(collector) if span.parent_span_id == whole.span_id]


async def submit_within(relay, flags):
    body = {"provider": "replicate", "model": MODEL, "input": {"prompt": "a private prompt", "sim": {"hold": True}}}
    headers = {"Idempotency-Key": flags, "traceparent": f"00-{TRACE}-{PARENT}-{flags}"}
    job = await relay.client.get((await relay.http.post("/v1/jobs", json=body, headers=headers)).json()["job_id"])
    return await relay.when(job, lambda now: now.state == "running")


async def test_a_trace_runs_from_create_to_completion_and_a_collector_holds_up_no_job(idle_relay):
    relay, is_answering, status = idle_relay, asyncio.Event(), 200
    is_answering.set()

    async def collect(request):
        await is_answering.wait()
        return web.Response(status=status)

    async with Endpoint(collect) as collector:
        relay.configure({"telemetry.otlp_endpoint": collector.url, "telemetry.otlp_headers.authorization": "Bearer x"})
        await relay.start()
        unsampled, job = [await submit_within(relay, flags) for flags in ("00", "01")]
        for held in (unsampled, job):
            await relay.sim.finish(held.provider_job_id)
            job = await relay.ended(held)
        whole, phases = await trace_of(collector, job)
        assert (whole.name, whole.trace_id.hex(), whole.parent_span_id.hex()) == ("job", TRACE, PARENT)
        assert attributes(whole).items() >= {"state": "completed", "model": MODEL, "tenant": "default"}.items()
        assert [it.name for it in phases if it.name != "queued"] == ["creating", "running", "copying", "announcing"]
        assert all(one.end_time_unix_nano == next_one.start_time_unix_nano for one, next_one in pairwise(phases))
        assert phases[-1].end_time_unix_nano == whole.end_time_unix_nano
        starts = (whole.start_time_unix_nano / 1e9, phases[-1].start_time_unix_nano / 1e9)
        assert starts == pytest.approx((job.created_at.timestamp(), job.finished_at.timestamp()), abs=1e-5, rel=0)

        whole, _ = await trace_of(collector, await relay.run({"status": "failed"}))
        assert (whole.status.message, whole.parent_span_id) == ("provider_failed", b"")
        assert len({span.trace_id for span in spans_at(collector)}) == 2
        for path, headers, body in collector.requests:
            assert (path, headers["Authorization"]) == ("/v1/traces", "Bearer x")
            assert unsampled.job_id.encode() not in body and b"private" not in body

        is_answering.clear()
        calls = len(collector.requests)
        await relay.run()
        await eventually(lambda: len(collector.requests) > calls)
        await relay.run()
        await relay.completions(5)
        status = 400
        is_answering.set()
        await scrape(relay.http, until=lambda page: page.total("traces_total", outcome="dropped"))
        await relay.stop_all()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SettingsError, match=r"jobrelay\[traces\]"):
        patch.delitem(sys.modules, "jobrelay.telemetry.spans")
        patch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
        try:
            await relay.start(["publisher"])
        finally:
            relay.nodes.clear()


def test_a_process_imports_no_tracing_sdk_unasked():
    program = "import sys, jobrelay.server.process; print([it for it in sys.modules if 'opentelemetry.sdk' in it])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
