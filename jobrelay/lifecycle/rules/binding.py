"""Learning which provider job a create made: from its reply, from a webhook, or from a lookup.

These three race, and whichever proves it first binds the attempt for good. A webhook alone is only a lead, because
its URL is not signed. A provider job that turns up after its attempt was given up is taken after all if the next
attempt is still unsent. Otherwise it is recorded and canceled.
"""

from msgspec.structs import replace

from jobrelay.lifecycle.draft import Draft
from jobrelay.lifecycle.facts import Observed
from jobrelay.lifecycle.rules import billing, callbacks, canceling, erasing, polling, sending, tracking
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import Candidate, Lead, Operation
from jobrelay.schemas.states import RANK, Source, is_end

LEADS_MAX = 10


def observe(job: Draft, fact: Observed) -> None:
    seen = fact.observation
    if job.row.erased_at:
        # This event may have put its payload into the store, so the job is swept again.
        seen = erasing.bare(seen)
        job.make_due("sweep")
    for create in job.operations.values():
        if create.kind == "create" and create.resource_id == seen.provider_job_id:
            tracking.track(job, create.attempt, seen, fact.source)
            return
    if fact.provider not in ("", job.row.provider):
        if not sending.is_forgotten_fallback(job.row, fact.attempt, fact.provider):
            return
        sending.catch_up(job, fact.attempt or 0, fact.provider)
    elif fact.attempt == job.row.attempt + 1:
        sending.catch_up(job, fact.attempt, job.row.provider)
    named = job.operations.get(("create", fact.attempt or 0))
    if named is None:
        return
    if named.resource_id is None:
        _keep_lead(job, named, Lead(seen, fact.echoed, job.now))
    else:
        billing.observe(job, named.attempt, seen)
        _report_duplicate(job, seen, fact.source)


def _keep_lead(job: Draft, create: Operation, lead: Lead) -> None:
    leads = {known.observation.provider_job_id: known for known in create.leads}
    known = leads.get(lead.observation.provider_job_id)
    if known and _reach(lead.observation) <= _reach(known.observation):
        job.row.duplicates += 1
        return
    if known is None and len(leads) >= LEADS_MAX:
        return
    leads[lead.observation.provider_job_id] = lead
    create = job.put(replace(create, leads=tuple(leads.values())))
    if create.attempt == job.row.attempt and not job.ended and sending.is_unsent(create):
        sending.become_uncertain(job, "webhook", "a webhook names this attempt, which we took to be unsent", "restored")
    elif not sending.in_flight(job):
        job.make_due("lookup")


def _reach(seen: Observation) -> tuple[int, bool, bool]:
    """An unknown status may well be an end, so it outranks any progress."""
    return RANK[seen.state or "running"], seen.state is None, not seen.partial


def _report_duplicate(job: Draft, seen: Observation, source: Source) -> None:
    candidate = Candidate(seen.provider_job_id, seen.status, "names an attempt that has its provider job")
    detail = "A second provider job names the same attempt, so the provider may bill twice. It moves nothing."
    job.open_review("duplicate", source, detail, "dismiss", seen.provider_job_id, (candidate,))


def bind(job: Draft, attempt: int, seen: Observation, source: Source, proof: str) -> None:
    create = job.operations["create", attempt]
    if create.resource_id is not None:
        if seen.handle and create.resource_id == seen.provider_job_id:
            job.put(replace(create, handle=seen.handle))
        observe(job, Observed(job.row.job_id, seen, source, attempt))
        return
    why = f"{seen.provider_job_id}, by {proof}"
    job.mark(
        create,
        "accepted",
        source,
        why,
        resource_id=seen.provider_job_id,
        handle=seen.handle,
        uncertain_since=None,
        leads=(),
    )
    job.settle_reviews(("result_mismatch",), source, "its record matches after all", seen.provider_job_id)
    if attempt < job.row.attempt and not job.ended and sending.is_unsent(job.create):
        job.mark(job.create, "failed", source, f"it is not sent, since attempt {attempt} has turned up")
        job.settle_reviews(("superseded_unsent",), source, "the job had been sent")
        job.row.attempt = attempt
    wanted = attempt == job.row.attempt and not job.ended
    if wanted:
        job.row.provider_job_id = seen.provider_job_id
        job.row.deadline_at = job.row.deadline_at or job.after(job.policy.deadline_for(job.row.model))
        job.drop("after", "submit")
        callbacks.note_start(job)
        job.settle_reviews(("no_proof", "several_candidates"), source, "the provider job was found")
        polling.start(job)
    tracking.track(job, attempt, seen, source)
    for lead in create.leads:
        observe(job, Observed(job.row.job_id, lead.observation, "webhook", attempt))
    if not is_end(seen.state) and (job.row.cancel_requested or not wanted):
        why = "a cancel was waiting" if wanted else "it turned up after its attempt was given up"
        canceling.cancel_at_provider(job, attempt, source, why)
    if not sending.in_flight(job):
        sending.hand_back_lookup(job)
