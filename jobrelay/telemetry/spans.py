"""A job's life as OpenTelemetry spans. They hold ids, states and times: no input, output, link or message."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from itertools import pairwise

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import DEFAULT_ON
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.records import JobRecord, JobRow, TimelineEntry
from jobrelay.schemas.states import is_end
from jobrelay.settings.telemetry import TelemetrySettings

EXPORT_SECONDS = 5
_PATH = "/v1/traces"
_EPOCH = datetime.fromtimestamp(0, UTC)
_ROW_FIELDS = ("job_id", "tenant", "provider", "model", "provider_job_id", "state", "attempt", "route")

Life = tuple[JobRecord, Sequence[TimelineEntry], datetime]  # A job, its state entries, and when it was announced.
Phase = tuple[str, datetime, datetime, dict[str, str]]


class SpanSender:
    def __init__(self, settings: TelemetrySettings) -> None:
        self._exporter = OTLPSpanExporter(
            endpoint=(settings.otlp_endpoint or "").removesuffix(_PATH) + _PATH,
            headers={name: value.get_secret_value() for name, value in settings.otlp_headers.items()},
            timeout=EXPORT_SECONDS,
        )
        # Spans are gathered and sent in one call, so that a failure is seen and a dead collector delays a stop only
        # once.
        self._finished = InMemorySpanExporter()
        resource = Resource.create({"service.name": "jobrelay", "service.version": version("jobrelay")})
        provider = TracerProvider(DEFAULT_ON, resource, shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._finished))
        self._tracer = provider.get_tracer("jobrelay")

    def send(self, lives: Sequence[Life]) -> int:
        """Send the traces that their callers sampled, and return how many. This call blocks."""
        self._finished.clear()
        sampled = sum(self._record(*life) for life in lives)
        if sampled and self._exporter.export(self._finished.get_finished_spans()) != SpanExportResult.SUCCESS:
            raise Unavailable("the collector at telemetry.otlp_endpoint did not take them")
        return sampled

    def _record(self, job: JobRecord, entries: Sequence[TimelineEntry], announced_at: datetime) -> bool:
        row = job.row
        # The job's times are by the database's clock, which may be ahead of ours.
        announced_at = max(announced_at, row.finished_at or row.created_at)
        caller = TraceContextTextMapPropagator().extract({"traceparent": row.traceparent or ""})
        whole = self._tracer.start_span("job", caller, SpanKind.CONSUMER, _attributes(row), None, _ns(row.created_at))
        if row.error:
            whole.set_status(StatusCode.ERROR, row.error.code)
        within = set_span_in_context(whole)
        for name, start, end, attributes in _phases(job, entries, announced_at):
            self._tracer.start_span(name, within, attributes=attributes, start_time=_ns(start)).end(_ns(end))
        whole.end(_ns(announced_at))
        return whole.get_span_context().trace_flags.sampled


def _attributes(row: JobRow) -> dict[str, str | int]:
    return {f"jobrelay.{name}": value for name in _ROW_FIELDS if (value := getattr(row, name)) is not None}


def _phases(job: JobRecord, entries: Sequence[TimelineEntry], announced_at: datetime) -> Iterator[Phase]:
    starts = [("announcing" if is_end(it.state) else str(it.state), it.at, it.source) for it in entries]
    latch, finished_at = job.row.latch, job.row.finished_at
    if latch and finished_at and latch.at < finished_at:
        starts.insert(-1, ("copying", latch.at, latch.source))
    for (name, start, source), (_, end, _) in pairwise([*starts, ("", announced_at, None)]):
        yield name, start, max(start, end), {"jobrelay.source": str(source)}
    for review in job.reviews:
        if review.resolution:
            yield "review", review.opened_at, review.resolution.at, {"jobrelay.reason": review.reason}


def _ns(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1) * 1000
