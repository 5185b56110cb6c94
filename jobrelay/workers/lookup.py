"""Asks the provider what became of an uncertain create.

Only a record that names the job and attempt proves that it happened; a like input at that time makes a candidate.
Only a list that is seen to reach past the last moment at which the create could have landed proves that it did not.
"""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from msgspec.structs import replace

from jobrelay.adapters.types import NoSuchJob, Order, Record, Rejected
from jobrelay.ledger import limits, reads
from jobrelay.ledger.claims import Claim
from jobrelay.ledger.database import Database
from jobrelay.lifecycle.facts import Finding, LookedUp, Report
from jobrelay.net.http import CallFailed
from jobrelay.net.tokens import WebhookTokens
from jobrelay.runtime.batching import Batcher
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import Candidate, JobRecord, Lead, Operation
from jobrelay.schemas.text import JsonText
from jobrelay.settings import Settings
from jobrelay.workers.account import Account
from jobrelay.workers.matching import has_other_input, has_same_input, may_be_of, names
from jobrelay.workers.orders import OrderBuilder, resolved_input
from jobrelay.workers.search import Search, Searcher, unclaimed

# The allowance for a provider's clock, until a job of ours there has shown how it runs.
CLOCK_SKEW = timedelta(minutes=2)
CANDIDATES_MAX = 10
# A create is repeated under its idempotency key only for this long. Most providers forget a key after a day.
KEY_AGE_MAX = timedelta(hours=1)


class Lookup:
    def __init__(self, settings: Settings, account: Account, orders: OrderBuilder, database: Database) -> None:
        self._account = account
        self._orders = orders
        self._database = database
        tokens = WebhookTokens(*settings.secret_keys)
        self._names = partial(names, tokens=tokens)
        self._may_be_of = partial(may_be_of, tokens=tokens)
        self._call_time = timedelta(seconds=settings.timing.call_timeout_seconds)
        self._settle_time = timedelta(seconds=settings.timing.settle_seconds)
        self._late_time = max(2 * self._call_time, timedelta(seconds=settings.timing.proof_grace_seconds))
        self._missing_grace = timedelta(seconds=settings.timing.missing_grace_seconds)
        self._searcher = Searcher(account, database)
        self._is_in_outage = Batcher[None, bool](self._ask_once)

    async def _ask_once(self, waiting: list[None]) -> list[bool]:
        """A recovery starts a thousand lookups together, which would otherwise take every connection."""
        return [await limits.is_in_outage(self._database, self._account.name)] * len(waiting)

    async def look_up(self, claim: Claim) -> Report:
        job_input = None
        with suppress(Refusal):
            job_input = claim.input and await resolved_input(self._database, claim.job.row, claim.input)
        unsettled = [op for op in claim.job.operations if op.leads or op.uncertain_since]
        findings = [await self._find(claim, create, job_input) for create in unsettled]
        return LookedUp(claim.job_id, claim.lease_id, tuple(findings))

    async def _find(self, claim: Claim, create: Operation, job_input: JsonText | None) -> Finding:
        where = self._account.adapter.where_to_find(claim.job.row.model, job_input)
        finding = Finding(create.attempt, has_list=where is not None, uncertain_since=create.uncertain_since)
        try:
            for lead in create.leads:
                verdict = await self._check_lead(claim.job, create, job_input, lead)
                if isinstance(verdict, Observation):
                    finding = replace(finding, proofs=(*finding.proofs, verdict))
                elif verdict:
                    finding = replace(finding, false_leads=(*finding.false_leads, verdict))
                else:
                    finding = replace(finding, missing_leads=(*finding.missing_leads, lead.observation.provider_job_id))
            if finding.proofs or create.uncertain_since is None:
                return finding
            # Asked before the search, so that a search which began during an outage is not taken for a clean one.
            is_outage = where is not None and await self._is_in_outage.submit(None)
            finding = replace(finding, is_outage=is_outage, proofs=await self._repeat_if_safe(claim, create))
            if where is None or finding.proofs:
                return finding
            search = await self._searcher.search(await self._plan(claim.job, create, job_input, where))
            return await self._read_hits(claim.job, create, job_input, search, finding)
        except (CallFailed, Refusal) as failure:
            return replace(finding, error=str(failure), is_outage=not isinstance(failure, Rejected | Refusal))

    async def _plan(self, job: JobRecord, create: Operation, job_input: JsonText | None, where: str) -> Search:
        """The span in which the create would be listed, on the provider's clock."""
        adapter = self._account.adapter
        offset = await self._searcher.clock_offset.submit(where) if adapter.lists_every_job(job.row.model) else None
        sent_at, landed_by = create.sent_at or job.row.created_at, create.uncertain_since or job.row.created_at
        is_provable = offset is not None
        # A create that is repeated under its idempotency key may land long after its first send.
        is_provable &= not adapter.is_idempotent(job.row.model)
        if create.doubt != "unanswered":
            # A submitter that we have not heard from may begin its call for one timeout, and wait for another.
            # After a restore, its claim may be as late as the failover.
            landed_by = max(landed_by, (landed_by if create.doubt == "restored" else sent_at) + 2 * self._call_time)
            # No such bound holds behind an upload. A restored ledger may have forgotten that a fallback has the job.
            is_provable &= not adapter.takes_file_bytes(job.row.model)
            is_provable &= create.doubt == "unheard" or len(job.row.targets or ()) <= 1
        if offset is None:
            after, before = sent_at - CLOCK_SKEW, landed_by + self._settle_time + CLOCK_SKEW
        else:
            # The offset includes the time that its own create took to land, so it must not make the span start later.
            after = sent_at + min(offset, timedelta()) - 2 * self._call_time
            before = landed_by + offset + self._settle_time

        def may_be_it(record: Record) -> bool:
            is_older = record.created_at is not None and record.created_at < after and not self._names(record, create)
            return not is_older and self._may_be_of(record, create, job_input)

        # A proof of absence would send the job again, so the list is read further, in case the create landed late.
        would_resend = is_provable and create.attempt == job.row.attempt and not job.row.finished_at
        return Search(where, after, before, may_be_it, is_provable, self._late_time * would_resend, job_input)

    async def _read_hits(
        self, job: JobRecord, create: Operation, job_input: JsonText | None, search: Search, finding: Finding
    ) -> Finding:
        """A list may leave out the webhook URL or the input, so each hit is read in full."""
        candidates: list[Candidate] = []
        distinct = {hit.observation.provider_job_id: hit for hit in search.hits}.values()
        for hit in sorted(distinct, key=lambda hit: (not self._names(hit, create), _distance(hit, search))):
            read = await self._account.read(self._account.about(job, hit.observation.provider_job_id, create.attempt))
            webhook_url = read.webhook_url or hit.webhook_url
            record = replace(hit, observation=read.observation, input=read.input or hit.input, webhook_url=webhook_url)
            if not self._may_be_of(record, create, job_input):
                continue
            if not await unclaimed(self._database, create.provider, [record], create.job_id):
                candidates.append(_candidate(record, "it may be this create, but another job has it"))
            elif self._names(record, create):
                return replace(finding, proofs=(record.observation,))
            else:
                alike = "the same input" if has_same_input(record, job_input) else "a like input"
                why = "created at about that time; its input is not shown"
                candidates.append(_candidate(record, f"{alike} at about that time" if record.input else why))
        is_absent = search.is_covered and not candidates
        return replace(finding, candidates=tuple(candidates[:CANDIDATES_MAX]), is_absent=is_absent)

    async def _repeat_if_safe(self, claim: Claim, create: Operation) -> tuple[Observation, ...]:
        """Under its idempotency key, a create that did arrive is answered again and not made again."""
        job, account = claim.job, self._account
        if not (claim.input and account.adapter.is_idempotent(job.row.model) and await self._is_wanted(claim, create)):
            return ()
        # The first send may have been signed with another of the secret keys, and a provider may compare the two.
        orders = await self._orders.under_each_key(job, claim.input)
        for order in orders[:-1]:
            with suppress(Rejected):
                return await self._repeat(claim, create, order)
        return await self._repeat(claim, create, orders[-1])

    async def _repeat(self, claim: Claim, create: Operation, order: Order) -> tuple[Observation, ...]:
        job, account = claim.job, self._account
        rate = replace(account.creates, in_flight_max=None)  # It already counts as in flight.
        grant = await account.token_soon(rate)
        # The wait for a token may have outlasted the job, or a cancel may have come, so the job is read again.
        if not await self._is_wanted(claim, create):
            return ()
        return ((await account.create(order, job.row.quota, grant.probe)).observation,)

    async def _is_wanted(self, claim: Claim, create: Operation) -> bool:
        """If the first create never arrived, a repeat is the send. So whatever stops a send stops a repeat."""
        job = (await reads.load_jobs(self._database, [claim.job_id]))[claim.job_id]
        row, now = job.row, datetime.now(UTC)
        if create.attempt != row.attempt or row.finished_at or row.cancel_requested or row.superseded:
            return False
        if create.doubt in (None, "restored") and len(row.targets or ()) > 1:
            return False  # A restored ledger may have forgotten that a fallback has the job.
        if now - job.sent_at > KEY_AGE_MAX or (row.deadline_at and now >= row.deadline_at):
            return False
        return not await reads.superseded_in_chain(self._database, row.earlier_ids)

    async def _check_lead(
        self, job: JobRecord, create: Operation, job_input: JsonText | None, lead: Lead
    ) -> Observation | Candidate | None:
        """Return the record that proves the lead, or why it is false, or None if it is too early to tell."""
        claimed = lead.observation
        if not self._account.adapter.traits.can_read:
            return claimed  # It came to this attempt's secret URL, and there is nothing else to ask.
        try:
            record = await self._account.read(self._account.about(job, claimed.provider_job_id, create.attempt))
        except NoSuchJob:
            if lead.missing_since is None or datetime.now(UTC) - lead.missing_since < self._missing_grace:
                return None
            return Candidate(claimed.provider_job_id, claimed.status, "the provider does not know it")
        is_named = self._names(record, create)
        if is_named is False:
            return _candidate(record, "its webhook URL names another job")
        # With no echo at all, the secret URL that the webhook came to is the only name. Any input must agree.
        if not (is_named or lead.echoed) and has_other_input(record, job_input):
            return _candidate(record, "its input is not this job's")
        if not await unclaimed(self._database, create.provider, [record], create.job_id):
            return _candidate(record, "it belongs to another job")
        return record.observation


def _candidate(record: Record, why: str) -> Candidate:
    return Candidate(record.observation.provider_job_id, record.observation.status, why, record.created_at)


def _distance(record: Record, search: Search) -> timedelta:
    return abs(search.before - record.created_at) if record.created_at else timedelta.max
