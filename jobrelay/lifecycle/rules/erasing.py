"""Erasure. A tombstone keeps the job's ids, key and end, so that nothing can revive it or pay for it again."""

from msgspec.structs import replace

from jobrelay.lifecycle.draft import Draft
from jobrelay.lifecycle.facts import Erased
from jobrelay.lifecycle.rules import canceling, copying, sending
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.paths import json_path, places_of
from jobrelay.schemas.records import JobError, Lead, LostFile
from jobrelay.schemas.render import asset_path
from jobrelay.schemas.text import parse_exactly


def erase(job: Draft, fact: Erased) -> None:
    row = job.row
    if row.erased_at:
        return
    row.callback_url = None
    if not job.ended:
        _cancel(job, fact)
    row.metadata, row.output, row.request_hash = "{}", None, ""
    row.files_lost = row.links_left = row.copied = row.logs = None
    row.error = row.error and JobError(row.error.code, "")
    row.latch = row.latch and replace(row.latch, error=None, output=None, payload_key=None, metrics=None)
    job.assets, job.reviews = (), ()
    for operation in list(job.operations.values()):
        job.put(replace(operation, leads=tuple(Lead(bare(lead.observation), lead.echoed) for lead in operation.leads)))
    job.drop("notify", "progress")
    job.schedule("sweep", job.now)
    job.note(fact.source, "erased")
    row.erased_at = job.now


def expire_files(job: Draft) -> None:
    """The job stays, and shows its files as lost."""
    if not job.assets:
        return
    row, links = job.row, {asset_path(asset.asset_id) for asset in job.assets}
    places = list(places_of(links, parse_exactly(row.output or "null")))
    # An output that was itself stored as a file has no places.
    lost = (LostFile(json_path(it), "output_expired", "Retention has deleted this file.") for it in places or [()])
    row.files_lost = (*(row.files_lost or ()), *lost)[: copying.LISTED_MAX]
    for link in links:
        row.output = row.output and row.output.replace(f'"{link}"', "null")
    job.assets = ()
    job.schedule("sweep", job.now)
    job.note("retention", "its files were deleted")


def bare(seen: Observation) -> Observation:
    """Enough to cancel a provider job that turns up late, and nothing of its content."""
    return Observation(seen.provider_job_id, seen.status, seen.state)


def _cancel(job: Draft, fact: Erased) -> None:
    job.row.cancel_requested = True
    if sending.is_unsent(job.create):
        job.mark(job.create, "failed", fact.source, "erased before it was sent")
    elif job.row.provider_job_id:
        canceling.cancel_at_provider(job, job.row.attempt, fact.source, "the job was erased")
    elif not sending.in_flight(job):
        sending.hand_back_lookup(job)
    job.end("canceled", fact.source, "erased while it was open")
