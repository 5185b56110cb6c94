"""The records of the `transitions` and `completions` topics."""

from datetime import datetime
from typing import Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import astuple, replace

from jobrelay.schemas.observation import SCHEMA_VERSION
from jobrelay.schemas.records import AssetRow, JobRecord, PublishedJob, TimelineEntry
from jobrelay.schemas.render import render_job
from jobrelay.schemas.states import Source, State
from jobrelay.schemas.text import JsonText
from jobrelay.schemas.views import Job

# This is under a broker's default limit of 1 MiB, with room for the key and headers.
EVENT_BYTES_MAX = 900_000
INLINE_BYTES_MAX = 256 * 1024

_encode = msgspec.json.Encoder().encode


class Completion(Struct, kw_only=True, gc=False):
    """A CloudEvents 1.0 event. A job has exactly one."""

    specversion: Literal["1.0"] = "1.0"
    id: str
    source: str = "urn:jobrelay"
    type: str
    subject: str
    time: datetime
    datacontenttype: str = "application/json"
    schemaversion: int = SCHEMA_VERSION
    traceparent: str | UnsetType = UNSET
    data: Job


class Transition(Struct, kw_only=True, gc=False):
    """One state change, with the job as the ledger held it just after. A tombstone has `job.erased_at`."""

    schema_version: int = SCHEMA_VERSION
    job_id: str
    state: State
    source: Source
    at: datetime
    job: PublishedJob
    input: JsonText | None = None  # Only a `creating` event has it, and only if it is small enough.
    assets: tuple[AssetRow, ...] | None = ()  # An end lists its files here, or has None if they are too many.
    handle: str | None = None
    borrowed: bool = False  # The provider job is an earlier job's.
    # Encrypted under `secret_key`, for a recovery. `job.callback_url` is set only in events of release 0.1.0.
    sealed_callback_url: str | None = None


class Outgoing(Struct, array_like=True, gc=False):
    """An event in the outbox."""

    stream: Literal["transitions", "completions", "group-transitions", "groups"]
    job_id: str  # Or a group's key.
    tenant: str
    type: str
    value: bytes
    route: str | None = None


def transition_event(
    job: JobRecord, entry: TimelineEntry, job_input: JsonText | None, sealed_callback_url: str | None = None
) -> Outgoing:
    """Build the event for a change of state, or for an erasure."""
    # The published fields come first in a row.
    row = PublishedJob(**dict(zip(PublishedJob.__struct_fields__, astuple(job.row), strict=False)))
    state = entry.state or row.state
    row.callback_url = None
    if row.latch and row.latch.output:
        row.latch = replace(row.latch, output=None)  # It holds the provider's links.
    event = Transition(job_id=row.job_id, state=state, source=entry.source, at=entry.at, job=row, assets=job.assets)
    event.sealed_callback_url = sealed_callback_url
    if create := job.create(row.attempt):
        event.handle, event.borrowed = create.handle, create.borrowed
    if job_input and len(job_input) <= INLINE_BYTES_MAX:
        event.input = job_input
    value = _encode(event)
    if len(value) > EVENT_BYTES_MAX:
        value = _encode(replace(event, input=None, assets=None if job.assets else ()))
    return Outgoing("transitions", row.job_id, row.tenant, f"jobrelay.transition.{entry.state or 'erased'}", value)


def completion_id(job_id: str) -> str:
    return f"evt_{job_id.removeprefix('job_')}"


def completion_event(job: JobRecord, api_url: str) -> Outgoing:
    row = job.row
    event = Completion(
        id=completion_id(row.job_id),
        type=f"jobrelay.job.{row.state}",
        subject=row.job_id,
        time=row.finished_at or row.created_at,
        traceparent=row.traceparent or UNSET,
        data=render_job(job, api_url),
    )
    value = _encode(event)
    if len(value) > EVENT_BYTES_MAX:
        job_url = f"{api_url}/v1/jobs/{row.job_id}"
        event.data = replace(event.data, output=msgspec.Raw(b"null"), output_assets=[], output_url=job_url)
        value = _encode(event)
    return Outgoing("completions", row.job_id, row.tenant, event.type, value, row.route)
