"""Runpod's queue-based endpoints. A job's model is its endpoint's id."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec
import orjson
from msgspec import Raw, Struct

from jobrelay.adapters import payloads
from jobrelay.adapters.base import Adapter
from jobrelay.adapters.payloads import NULL
from jobrelay.adapters.types import Live, Order, ProviderJob, Record, Rejected, Traits
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.identity import UNKNOWN_MODEL
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.states import State, is_end
from jobrelay.schemas.text import JsonText

STATES: dict[str, State] = {
    "IN_QUEUE": "queued",
    "IN_PROGRESS": "running",
    "RUNNING": "running",
    "COMPLETED": "completed",
    "FAILED": "failed",
    "TIMED_OUT": "failed",
    "CANCELLED": "canceled",
}

_ENDPOINT = re.compile(r"\w[\w-]*", re.ASCII)


class _Job(Struct, rename="camel", gc=False):
    id: str
    status: str
    input: Raw = NULL
    output: Raw = NULL
    error: Any = None
    webhook: Any = None
    execution_time: Raw = NULL
    delay_time: Raw = NULL


_decode = msgspec.json.Decoder(_Job).decode


class RunpodAdapter(Adapter):
    title = "Runpod"
    traits = Traits(
        base_url="https://api.runpod.ai/v2",
        asset_hosts=("image.runpod.ai", "video.runpod.ai", "audio.runpod.ai"),
        creates_per_second=50,
        reads_per_second=50,
        deadline_seconds=90_000,  # Runpod itself deletes a job after a day.
        webhooks_are_hints=True,
        reads_under_model=True,
        has_live=True,
        limits_per_model=True,
        keeps_seconds=1800,
        run_seconds=("executionTime", 0.001),
        billed_ends=("completed", "failed", "canceled"),
    )

    def check_model(self, model: str) -> None:
        if not _ENDPOINT.fullmatch(model):
            raise Refusal(400, "invalid_model", "A Runpod model is an endpoint's id: letters, digits and `-`.")

    async def create(self, order: Order) -> Record:
        body = {"input": orjson.Fragment(order.input), **({"webhook": order.webhook_url} if order.webhook_url else {})}
        return self.record(await self.call("POST", f"/{order.model}/run", orjson.dumps(body)))

    async def read(self, job: ProviderJob) -> Record:
        return self.record(await self.call("GET", _path("status", job)), job)

    async def cancel(self, job: ProviderJob) -> Record | None:
        """Cancel only an unfinished job, and ignore the reply. A cancel's effect on a finished one is undocumented."""
        record = await self.read(job)
        if is_end(record.observation.state):
            return record
        await self.send_cancel(job)
        return None

    async def send_cancel(self, job: ProviderJob) -> None:
        await self.call("POST", _path("cancel", job))

    def parse(self, payload: bytes) -> Record:
        job, payload = payloads.decoded(payload, _decode, "a job of Runpod's")
        state = STATES.get(job.status)
        seen = Observation(
            provider_job_id=payloads.checked_id(job.id),
            status=payloads.label(job.status) or "",
            state=state,
            output=payloads.output_text(job.output) if is_end(state) else None,
            error=payloads.message(_exception(job.error).get("error_message", job.error)),
            metrics=_usage(job) if is_end(state) else None,
        )
        return self.with_last_logs(Record(seen, payload, job.webhook if isinstance(job.webhook, str) else None))

    def parse_live(self, payload: bytes) -> Live:
        """Before the end, `output` holds the worker's last progress update, which is no part of the result."""
        job = _decode(payload)
        if isinstance(traceback := _exception(job.error).get("error_traceback"), str):
            return Live(logs=traceback)
        update = None if is_end(STATES.get(job.status)) else payloads.message(payloads.value_of(job.output))
        return Live(logs=update and f"{update}\n")


def _path(action: str, job: ProviderJob) -> str:
    if job.model == UNKNOWN_MODEL or not _ENDPOINT.fullmatch(job.model):
        raise Rejected("Runpod reads a job only under its endpoint. Give the endpoint's id as `model`.")
    return f"/{job.model}/{action}/{quote(job.id, safe='')}"


def _usage(job: _Job) -> JsonText | None:
    times = {"executionTime": job.execution_time, "delayTime": job.delay_time}
    return payloads.metrics_text(Raw(msgspec.json.encode({name: it for name, it in times.items() if it != NULL})))


def _exception(error: Any) -> dict[str, Any]:
    """An uncaught exception comes as JSON within a string."""
    with suppress(msgspec.DecodeError, RecursionError):
        if isinstance(error, str):
            return msgspec.json.decode(error, type=dict[str, Any])
    return {}
