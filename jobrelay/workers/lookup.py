"""Asks the provider what became of an uncertain create.

Only a record that names the job and attempt is proof. The same input at the same time makes a candidate.
"""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from jobrelay.adapters.types import NoSuchJob, Record
from jobrelay.ledger import reads
from jobrelay.ledger.claims import Claim
from jobrelay.ledger.database import Database
from jobrelay.ledger.events import jobs_by_provider_id
from jobrelay.lifecycle.facts import Finding, LookedUp, Report
from jobrelay.net.http import CallFailed
from jobrelay.net.links import without_links
from jobrelay.net.tokens import WebhookTokens, token_in
from jobrelay.runtime.batching import Batcher
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.identity import same_json
from jobrelay.schemas.names import reference
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import Candidate, JobRecord, Lead, Operation
from jobrelay.schemas.text import JsonText
from jobrelay.settings import Settings
from jobrelay.workers.account import Account
from jobrelay.workers.orders import OrderBuilder, resolved_input

CLOCK_SKEW = timedelta(seconds=30)
PAGES_MAX = 500
CANDIDATES_MAX = 10
# Providers forget idempotency keys, most of them after a day.
KEYS_LAST = timedelta(hours=1)


class _Search(Struct):
    where: str
    create: Operation
    input: JsonText | None
    after: datetime
    before: datetime
    hits: list[Record]


class Lookup:
    def __init__(self, settings: Settings, account: Account, orders: OrderBuilder, database: Database) -> None:
        self._account = account
        self._orders = orders
        self._database = database
        self._tokens = WebhookTokens(settings.secret_key.get_secret_value())
        self._call_time = timedelta(seconds=settings.timing.call_timeout_seconds)
        # An outage leaves many creates uncertain at once. They share one pass over the provider's list.
        self._searches = Batcher[_Search, list[Record]](self._search_together)

    async def look_up(self, claim: Claim) -> Report:
        job_input = None
        with suppress(Refusal):
            job_input = claim.input and await resolved_input(self._database, claim.job.row, claim.input)
        unsettled = [op for op in claim.job.operations if op.leads or op.uncertain_since]
        findings = [await self._find(claim, create, job_input) for create in unsettled]
        return LookedUp(claim.job_id, claim.lease_id, tuple(findings))

    async def _find(self, claim: Claim, create: Operation, job_input: JsonText | None) -> Finding:
        proofs: list[Observation] = []
        false_leads: list[Candidate] = []
        candidates: list[Candidate] = []
        error = None
        where = self._account.adapter.where_to_find(claim.job.row.model, job_input)
        try:
            for lead in create.leads:
                verdict = await self._check_lead(claim.job, create, job_input, lead)
                if isinstance(verdict, Observation):
                    proofs.append(verdict)
                else:
                    false_leads.append(verdict)
            if not proofs and create.uncertain_since and create.sent_at:
                proofs = await self._repeat_if_safe(claim, create)
                if not proofs and where is not None:
                    latest = max(create.sent_at + self._call_time, create.uncertain_since)
                    after, before = create.sent_at - CLOCK_SKEW, latest + CLOCK_SKEW
                    hits = await self._searches.submit(_Search(where, create, job_input, after, before, []))
                    proofs, candidates = await self._read_hits(claim.job, create, job_input, hits)
        except (CallFailed, Refusal) as failure:
            error = str(failure)
        return Finding(create.attempt, tuple(proofs), tuple(candidates), tuple(false_leads), error, where is not None)

    async def _repeat_if_safe(self, claim: Claim, create: Operation) -> list[Observation]:
        """Under its idempotency key, a create that did arrive is answered again and not made again."""
        job, account = claim.job, self._account
        if not (claim.input and account.adapter.is_idempotent(job.row.model) and await self._is_wanted(job, create)):
            return []
        order = await self._orders.for_attempt(job, claim.input or "")
        rate = replace(account.creates, in_flight_max=None)  # It already counts as in flight.
        return [(await account.paced(partial(account.adapter.create, order), rate)).observation]

    async def _is_wanted(self, job: JobRecord, create: Operation) -> bool:
        """If the first create never arrived, a repeat is the send. So whatever stops a send stops a repeat."""
        row, now = job.row, datetime.now(UTC)
        if create.attempt != row.attempt or row.finished_at or row.cancel_requested or row.superseded:
            return False
        if len(row.targets or ()) > 1:
            return False  # A restored ledger may have forgotten that a fallback has the job.
        if now - job.sent_at > KEYS_LAST or (row.deadline_at and now >= row.deadline_at):
            return False
        return not (row.after and await reads.superseded_in_chain(self._database, row.after))

    def _names(self, record: Record, create: Operation) -> bool | None:
        """Whether the record's reference or webhook URL is this attempt's. None if that cannot be told."""
        if record.reference is not None:
            return record.reference == reference(create.job_id, create.attempt)
        if record.webhook_url is None:
            return None
        token = token_in(record.webhook_url)
        if token is None or not token.startswith(f"{create.job_id}.{create.attempt}."):
            return False
        # A token that does not verify may be from an earlier `secret_key`. That makes a candidate, never proof.
        return True if self._tokens.read(create.provider, token) else None

    async def _check_lead(
        self, job: JobRecord, create: Operation, job_input: JsonText | None, lead: Lead
    ) -> Observation | Candidate:
        claimed = lead.observation
        if not self._account.adapter.traits.can_read:
            return claimed  # It came to this attempt's secret URL, and there is nothing else to ask.
        try:
            record = await self._account.read(self._account.about(job, claimed.provider_job_id, create.attempt))
        except NoSuchJob:
            return Candidate(claimed.provider_job_id, claimed.status, "the provider does not know it")
        names = self._names(record, create)
        if names is False:
            return _candidate(record, "its webhook URL names another job")
        # With no echo at all, the secret URL that the webhook came to is the only name. Any input must agree.
        if not (names or lead.echoed or record.input is None or _same_input(record, job_input)):
            return _candidate(record, "its input is not this job's")
        if not await self._unclaimed([record], create.job_id):
            return _candidate(record, "it belongs to another job")
        return record.observation

    async def _search_together(self, searches: list[_Search]) -> list[list[Record] | Exception]:
        failures: dict[str, Exception] = {}
        for where in {search.where for search in searches}:
            try:
                await self._search(where, [search for search in searches if search.where == where])
            except CallFailed as failure:
                failures[where] = failure
        return [failures.get(search.where, search.hits) for search in searches]

    async def _search(self, where: str, searches: list[_Search]) -> None:
        pages = 0
        for after, before in _merged([(search.after, search.before) for search in searches]):
            cursor = None
            while True:
                if (pages := pages + 1) > PAGES_MAX:
                    raise CallFailed(f"The provider's list for that time has over {PAGES_MAX} pages.")
                listing = await self._account.paced(partial(self._account.adapter.find, where, after, before, cursor))
                self._sift(await self._unclaimed(listing.records), searches)
                if (cursor := listing.next_cursor) is None:
                    break

    def _sift(self, records: list[Record], searches: list[_Search]) -> None:
        for record in records:
            for search in searches:
                names = self._names(record, search.create)
                in_time = record.created_at is None or search.after <= record.created_at <= search.before
                alike = names is None and in_time and (record.input is None or _same_input(record, search.input))
                if names or alike:
                    search.hits.append(record)

    async def _read_hits(
        self, job: JobRecord, create: Operation, job_input: JsonText | None, hits: list[Record]
    ) -> tuple[list[Observation], list[Candidate]]:
        """A list may leave out the webhook URL or the input, so each hit is read in full."""
        proofs: list[Observation] = []
        candidates: list[Candidate] = []
        distinct = {hit.observation.provider_job_id: hit for hit in hits}.values()
        for hit in sorted(distinct, key=lambda hit: (not self._names(hit, create), _distance(hit, create))):
            read = await self._account.read(self._account.about(job, hit.observation.provider_job_id, create.attempt))
            record = replace(
                hit,
                observation=read.observation,
                input=read.input or hit.input,
                webhook_url=read.webhook_url or hit.webhook_url,
            )
            names = self._names(record, create)
            if names:
                proofs.append(record.observation)
                break
            if names is None and len(candidates) < CANDIDATES_MAX:
                if record.input is None:
                    candidates.append(_candidate(record, "created at about that time; its input is not shown"))
                elif _same_input(record, job_input):
                    candidates.append(_candidate(record, "the same input at about that time"))
        return proofs, candidates

    async def _unclaimed(self, records: list[Record], job_id: str | None = None) -> list[Record]:
        ids = [(self._account.name, record.observation.provider_job_id) for record in records]
        owners = await jobs_by_provider_id(self._database, ids)
        return [record for record, key in zip(records, ids, strict=True) if owners.get(key, job_id) == job_id]


def _same_input(record: Record, job_input: JsonText | None) -> bool:
    return (
        record.input is not None and job_input is not None and same_json(without_links(bytes(record.input)), job_input)
    )


def _candidate(record: Record, why: str) -> Candidate:
    return Candidate(record.observation.provider_job_id, record.observation.status, why, record.created_at)


def _distance(record: Record, create: Operation) -> timedelta:
    return abs(record.created_at - create.sent_at) if record.created_at and create.sent_at else timedelta.max


def _merged(spans: list[tuple[datetime, datetime]]) -> list[tuple[datetime, datetime]]:
    merged: list[tuple[datetime, datetime]] = []
    for after, before in sorted(spans):
        if merged and after <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(before, merged[-1][1])
        else:
            merged.append((after, before))
    return merged
