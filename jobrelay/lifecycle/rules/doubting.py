"""What a lookup's findings mean for a create whose outcome is unknown.

A record that names the attempt binds it. A list that covers the time of the send and holds nothing like it proves that
the create did not happen, and only then is it sent again unasked. What neither settles follows `if_uncertain`. The
search outlives its attempt and its job, so that a provider job which turns up is canceled.
"""

from datetime import timedelta

from msgspec.structs import replace

from jobrelay.lifecycle.draft import Draft
from jobrelay.lifecycle.facts import Finding, LookedUp
from jobrelay.lifecycle.rules import binding, sending
from jobrelay.schemas.records import BACKGROUND, Candidate, JobError, Operation, Task
from jobrelay.schemas.states import RESENDS_MAX, ReviewAction, ReviewReason, Source

# This many times `proof_grace_seconds` bounds the wait for an outage to pass, and the search for an abandoned create.
GRACES_MAX = 10
# A request that the provider always drops, or always leaves in doubt, must not be sent for ever. Outages and
# crashes use up attempts too, and can take five from one unlucky job.
UNPAID_ATTEMPTS_MAX = 10
BACKGROUND_SECONDS_MAX = 900


def claim_lookup(job: Draft, task: Task, lease_id: str) -> None:
    if sending.in_flight(job):
        sending.become_uncertain(job, "lookup", "the submitter's lease ran out before a reply was recorded", "unheard")
        task = job.tasks["lookup"]
    job.lease(task, lease_id)


def looked_up(job: Draft, fact: LookedUp) -> None:
    # A failover may have made the ledger forget an attempt that this lookup knew of.
    fact = replace(fact, findings=tuple(it for it in fact.findings if ("create", it.attempt) in job.operations))
    for finding in fact.findings:
        for proof in finding.proofs:
            binding.bind(job, finding.attempt, proof, "lookup", "a record that names this job and attempt")
        _drop_false_leads(job, finding)
        _note_missing_leads(job, finding)
    task = job.held_by(fact.lease_id)
    # A proof counts even if its lease has run out. Otherwise a search that outlasts each lease would never end.
    settled = [_settle_if_absent(job, finding) for finding in fact.findings]
    if task is None:
        if any(settled) and not sending.in_flight(job):
            sending.hand_back_lookup(job)
        return
    # The grace time counts only while the provider is well, since only then can its records show anything.
    is_outage = any(finding.is_outage for finding in fact.findings)
    task = replace(task, missing_since=None if is_outage else task.missing_since or job.now)
    for finding in fact.findings:
        _settle(job, job.operations["create", finding.attempt], finding, task)
    _look_again(job, task, fact.findings)


def _drop_false_leads(job: Draft, finding: Finding) -> None:
    for false_lead in finding.false_leads:
        create = job.operations["create", finding.attempt]
        kept = tuple(lead for lead in create.leads if lead.observation.provider_job_id != false_lead.provider_job_id)
        if kept == create.leads:
            continue  # The create was settled while this lookup ran.
        job.put(replace(create, leads=kept))
        detail = "A webhook named this job, but the provider's record does not match it. It moves nothing."
        job.open_review("result_mismatch", "lookup", detail, "dismiss", false_lead.provider_job_id, (false_lead,))


def _note_missing_leads(job: Draft, finding: Finding) -> None:
    """A 404 is believed only once it has lasted, however long the lead waited for its first read."""
    create = job.operations["create", finding.attempt]
    leads = tuple(
        replace(lead, missing_since=lead.missing_since or job.now)
        if lead.observation.provider_job_id in finding.missing_leads
        else lead
        for lead in create.leads
    )
    if leads != create.leads:
        job.put(replace(create, leads=leads))


def _settle_if_absent(job: Draft, finding: Finding) -> bool:
    """The proof must be about the present doubt: after a recovery, an earlier one may lack a forgotten resend."""
    create = job.operations["create", finding.attempt]
    if not (finding.is_absent and create.uncertain_since) or create.leads:
        return False
    if create.uncertain_since != finding.uncertain_since:
        return False
    why = "the provider's list shows that it did not happen"
    job.mark(create, "failed", "lookup", why, uncertain_since=None, doubt=None)
    if create.attempt == job.row.attempt and not job.ended:
        _send_again(job, UNPAID_ATTEMPTS_MAX, "The provider failed each create, and made no job. Nothing was paid.")
    return True


def _settle(job: Draft, create: Operation, finding: Finding, task: Task) -> None:
    if create.uncertain_since is None:
        return
    is_wanted, grace = create.attempt == job.row.attempt and not job.ended, _grace(job)
    is_past_grace = task.missing_since is not None and job.now - task.missing_since >= grace
    is_past_hope = job.now - create.uncertain_since >= GRACES_MAX * grace
    if not is_wanted:
        if is_past_hope or (is_past_grace and not finding.has_list):
            job.mark(create, "failed", "lookup", "no provider job turned up", uncertain_since=None)
    elif is_past_hope or create.state == "needs_review" or (is_past_grace and not _is_too_early(job, create, finding)):
        _give_up_on_proof(job, finding, task)


def _is_too_early(job: Draft, create: Operation, finding: Finding) -> bool:
    """A silent submitter's create may land for two call timeouts, and no list can prove it absent before then."""
    if create.doubt != "unheard" or create.sent_at is None or finding.candidates or not finding.has_list:
        return False
    return job.now < create.sent_at + timedelta(seconds=2 * job.policy.timing.call_timeout_seconds) + _grace(job)


def _give_up_on_proof(job: Draft, finding: Finding, task: Task) -> None:
    said = f" The last error: {task.last_error}" if task.last_error else ""
    unknown = f"The provider did not confirm the create, and its records do not show whether it was billed.{said}"
    match job.row.if_uncertain:
        case "resend":
            abandon(job, "lookup", "no proof within the grace time, and if_uncertain is resend")
            _send_again(job, RESENDS_MAX + 1, unknown)
        case "fail":
            abandon(job, "lookup", "no proof within the grace time, and if_uncertain is fail")
            job.fail("lookup", JobError("provider_failed", unknown))
        case _:
            _open_review(job, finding, said)


def abandon(job: Draft, source: Source, why: str) -> None:
    """Give the current attempt up. It stays uncertain, and so is still searched for."""
    job.mark(job.create, "failed", source, why)
    sending.hand_back_lookup(job)


def _send_again(job: Draft, attempts_max: int, why_not: str) -> None:
    if job.row.attempt >= attempts_max:
        job.fail("lookup", JobError("provider_failed", why_not))
    else:
        sending.next_attempt(job, "lookup")


def _open_review(job: Draft, finding: Finding, said: str) -> None:
    """It never recommends `resend`: where that is safe, the job has been sent again already."""
    if job.create.state != "needs_review":
        job.mark(job.create, "needs_review", "lookup", "no proof within the grace time")
    candidates = finding.candidates or (_known_candidates(job) if finding.error else ())
    count = len(candidates)
    recommended: ReviewAction | None = "bind" if count and not finding.error else None
    detail = "The provider may have created this job, and no record proves it. "
    if finding.error:
        detail += f"The search failed, and goes on: {finding.error}"
    elif not finding.has_list:
        detail += "It has no list to search: look in its dashboard, or wait for the job's webhook."
    elif count:
        detail += f"Provider jobs with a like input at about that time: {count}."
    else:
        detail += "Its list shows no such job, but is not known to be complete for that time. The search goes on."
    job.settle_reviews(("no_proof",) if count > 1 else ("several_candidates",), "lookup", "the candidates changed")
    reason: ReviewReason = "several_candidates" if count > 1 else "no_proof"
    job.open_review(reason, "lookup", detail if finding.error else detail + said, recommended, candidates=candidates)


def _known_candidates(job: Draft) -> tuple[Candidate, ...]:
    """A search that failed takes nothing away from what an earlier one found."""
    reviews = (it for it in job.reviews if it.resolution is None and it.reason in ("no_proof", "several_candidates"))
    return next((it.candidates for it in reviews), ())


def _look_again(job: Draft, task: Task, findings: tuple[Finding, ...]) -> None:
    error = next((finding.error for finding in findings if finding.error), None)
    can_search = error is not None or any(finding.has_list for finding in findings)
    creates = [op for op in job.operations.values() if op.leads or op.uncertain_since]
    if not any(op.leads or op.state != "needs_review" or can_search for op in creates):
        job.drop("lookup")
        return
    is_urgent = any(op.leads or (op.state == "sent" and not job.ended) for op in creates)
    due_at = job.retry_at(task.tries)
    if is_urgent and task.missing_since and task.missing_since + _grace(job) > job.now:
        due_at = min(due_at, task.missing_since + _grace(job))
    elif not is_urgent:
        waited = (job.now - max(op.uncertain_since or job.now for op in creates)).total_seconds()
        due_at = job.after(min(max(waited / 4, sending.FIRST_LOOKUP_SECONDS), BACKGROUND_SECONDS_MAX))
    lane, last_error = None if is_urgent else BACKGROUND, error or task.last_error
    job.tasks["lookup"] = replace(
        task, due_at=due_at, lane=lane, lease_id=None, tries=task.tries + 1, last_error=last_error
    )


def _grace(job: Draft) -> timedelta:
    return timedelta(seconds=job.policy.timing.proof_grace_seconds)
