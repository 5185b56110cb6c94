"""Counts of what this process did. Every label's values come from the code or the settings, never from a caller."""

import os
from collections.abc import Iterable
from functools import cache
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics import disable_created_metrics
from prometheus_client.multiprocess import MultiProcessCollector

from jobrelay.schemas.states import EndState

_BUCKET_SECONDS = (0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 14_400, 86_400)

disable_created_metrics()  # type: ignore[no-untyped-call]
_registry = CollectorRegistry()
ProcessCollector(registry=_registry)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"jobrelay_{name}", meaning, labels, registry=_registry)


def _histogram(name: str, meaning: str, *labels: str) -> Histogram:
    return Histogram(f"jobrelay_{name}", meaning, labels, buckets=_BUCKET_SECONDS, registry=_registry)


def _gauge(name: str, meaning: str) -> Gauge:
    return Gauge(f"jobrelay_{name}", meaning, registry=_registry, multiprocess_mode="livemax")


settings_refused = _gauge("settings_refused", "1 while the settings' files are refused, and older ones are in use.")
settings_needing_restart = _gauge("settings_needing_restart", "Changed settings that wait for a restart.")

# Each of these takes label values and returns a series. They are cached, because `labels` costs several increments.
webhooks = cache(_counter("webhooks_total", "Webhooks answered.", "provider", "status").labels)
api_requests = cache(_counter("api_requests_total", "API requests answered.", "method", "route", "status").labels)
tasks = cache(_counter("tasks_total", "Tasks whose report is committed.", "provider", "kind", "outcome").labels)
jobs_ended = cache(_counter("jobs_ended_total", "Completion events committed to Kafka.", "provider", "state").labels)
job_seconds = cache(_histogram("job_duration_seconds", "From a job's creation to its end.", "provider").labels)
traces = cache(_counter("traces_total", "Jobs chosen for tracing.", "outcome").labels)


def start_at_zero(providers: Iterable[str]) -> None:
    """Create series at zero. Prometheus would otherwise miss their first increase, such as the first failure."""
    for provider in providers:
        job_seconds(provider)
        for state in get_args(EndState):
            jobs_ended(provider, state)
        for status in (200, 401, 503):
            webhooks(provider, status)


def render_counts() -> bytes:
    """Render the counters of all the workers on this port, which share them through a folder. This call blocks."""
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return generate_latest(_registry)
    return generate_latest(MultiProcessCollector(None))  # type: ignore[no-untyped-call]
