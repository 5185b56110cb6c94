"""Counts, logs and traces each completion once Kafka has committed it."""

import logging
from collections.abc import Iterable
from datetime import datetime

import msgspec
from msgspec import Struct

from jobrelay.schemas.events import Outgoing
from jobrelay.telemetry import metrics
from jobrelay.telemetry.tracer import Tracer

log = logging.getLogger(__name__)


class _Job(Struct, gc=False):
    provider: str
    state: str
    created_at: datetime


class _Completion(Struct, gc=False):
    """The fields of a completion that are needed here. The decoder skips the rest, which is much cheaper."""

    time: datetime
    data: _Job
    traceparent: str | None = None


_decode = msgspec.json.Decoder(_Completion).decode


def note_endings(events: Iterable[Outgoing], tracer: Tracer | None) -> None:
    for event in events:
        if event.stream == "completions":
            completion = _decode(event.value)
            job = completion.data
            seconds = (completion.time - job.created_at).total_seconds()
            metrics.jobs_ended(job.provider, job.state).inc()
            metrics.job_seconds(job.provider).observe(seconds)
            log.debug("Announced %s as %s, %.3f seconds after its creation", event.job_id, job.state, seconds)
            if tracer:
                tracer.add(event.job_id, has_parent=completion.traceparent is not None)
