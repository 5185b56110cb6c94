"""Locks jobs, applies `decide` to them, and writes what changed. Nothing else writes a job.

A job's rows, its next task and its events go into one transaction. So no crash can leave a change unannounced, or an
open job with nothing due. Locks are taken in the order of job ids, so that two batches do not deadlock.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from jobrelay.ledger import signals, usage
from jobrelay.ledger.database import Transaction
from jobrelay.ledger.statements import PROGRESS
from jobrelay.lifecycle.decide import decide
from jobrelay.lifecycle.draft import Changes, Policy
from jobrelay.lifecycle.facts import Fact, RuleFailed
from jobrelay.net.sealing import seal
from jobrelay.runtime.loops import IDLE_SECONDS
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.events import Outgoing, completion_event, transition_event
from jobrelay.schemas.observation import Observation, ProviderEvent
from jobrelay.schemas.records import JobRecord, JobRow, TimelineEntry
from jobrelay.schemas.states import is_end
from jobrelay.schemas.text import JsonText
from jobrelay.settings import Settings

log = logging.getLogger(__name__)

# A parked event's provider job cannot be ours, may be, or names a job of ours that the ledger lacks.
Origin = Literal["foreign", "unknown", "orphan"]

OUTBOX_ROW_BYTES = 1024 * 1024
TRANSITION_DELAY_SECONDS = 0.1

decode_jobs = msgspec.json.Decoder(list[JobRecord]).decode
_encode_json = msgspec.json.Encoder().encode
_encode_events = msgspec.msgpack.Encoder().encode


def as_json(rows: Iterable[Any]) -> str:
    """Encode rows as one parameter, which costs far less than a parameter for each value."""
    return _encode_json(rows).decode()


class JobBatch:
    def __init__(self, transaction: Transaction, policy_of: Callable[[str], Policy], settings: Settings) -> None:
        self.transaction = transaction
        self.policy_of = policy_of
        self.jobs: dict[str, JobRecord] = {}
        self.timeline: list[TimelineEntry] = []
        self.rule_errors: list[Exception] = []
        self._settings = settings
        self._stored: dict[str, JobRecord] = {}
        self._counted: dict[str, JobRow | None] = {}  # Each job's row as the usage totals have it.
        self.new_inputs: dict[str, JsonText] = {}
        self._events: list[Outgoing] = []
        self._parked: list[dict[str, object]] = []

    async def lock(self, job_ids: Collection[str]) -> None:
        if job_ids:
            self.transaction.run("lock_jobs", job_ids=list(job_ids))
            await self.load(job_ids)

    async def load(self, job_ids: Collection[str]) -> None:
        """Load jobs without locking them: they are locked already, or this is a dry run."""
        ((records,),) = await self.transaction.rows("load_jobs", job_ids=list(job_ids))
        for job in decode_jobs(records):
            self._stored[job.row.job_id] = self.jobs[job.row.job_id] = job
            self._counted.setdefault(job.row.job_id, job.row)

    def add_inserted(self, row: JobRow, job_input: JsonText | None) -> None:
        """Take in a new job whose row, and nothing else yet, this transaction has inserted."""
        self._stored[row.job_id] = self.jobs[row.job_id] = JobRecord(row)
        self._counted[row.job_id] = None
        if job_input is not None:
            self.new_inputs[row.job_id] = job_input

    def apply(self, fact: Fact, *, announce: bool = True) -> JobRecord:
        """A `Refusal` is raised, and changes nothing. Any other error in a rule becomes a fact about the job."""
        job = self.jobs[fact.job_id]
        now, policy = self.transaction.now, self.policy_of(job.row.provider)
        try:
            self.take(decide(job, fact, now, policy), announce=announce)
        except Refusal:
            raise
        except Exception as error:
            log.exception("Cannot apply %s to %s", type(fact).__name__, fact.job_id)
            self.rule_errors.append(error)
            self.take(decide(job, RuleFailed(fact.job_id, fact, type(error).__name__), now, policy), announce=announce)
        return self.jobs[fact.job_id]

    def take(self, changes: Changes, *, announce: bool = True) -> None:
        job = changes.job
        if announce and changes.timeline:
            self._events += list(self._events_of(job, changes.timeline))
        self.jobs[job.row.job_id] = job
        self.timeline += changes.timeline

    def _events_of(self, job: JobRecord, entries: list[TimelineEntry]) -> Iterator[Outgoing]:
        row, keep_inputs = job.row, self._settings.kafka.keep_inputs
        url = row.callback_url if keep_inputs else None
        for entry in entries:
            if entry.state:
                job_input = self.new_inputs.get(row.job_id) if keep_inputs and entry.state == "creating" else None
                sealed = url and seal(self._settings.secret_key.get_secret_value(), row.job_id, url)
                yield transition_event(job, entry, job_input, sealed)
                if is_end(entry.state) and row.shadow_of is None:
                    yield completion_event(job, self._settings.api_url)
        if row.erased_at and not self.jobs[row.job_id].row.erased_at:
            yield transition_event(job, entries[-1], None)

    def announce(self, events: Iterable[Outgoing]) -> None:
        self._events += events

    def park(self, provider: str, seen: Observation, origin: Origin, event: ProviderEvent | None = None) -> None:
        """Keep an event that belongs to no job, or to none yet."""
        row = {"provider": provider, "provider_job_id": seen.provider_job_id, "provider_status": seen.status}
        self._parked.append(
            row
            | {"partial": seen.partial, "observation": seen, "origin": origin, "received_at": self.transaction.now}
            | ({"received_at": event.received_at, "source": event.source, "adoption": event.adoption} if event else {})
        )

    def write(self) -> None:
        changed: defaultdict[str, list[Any]] = defaultdict(list)  # The rows for each `write_` statement.
        erased, fileless, totals = [], [], usage.Changes()
        for job_id, job in self.jobs.items():
            stored = self._stored[job_id]
            if job is stored:
                continue
            if job.row.erased_at and not stored.row.erased_at:
                erased.append(job_id)
            elif stored.assets and not job.assets:
                fileless.append(job_id)
            if job.row != stored.row:
                progress = {name: getattr(job.row, name) for name in PROGRESS}
                if replace(stored.row, **progress) == job.row:
                    changed["progress"].append(progress)
                else:
                    changed["jobs"].append(job.row)
            totals.add(self._counted[job_id], job.row)
            changed["operations"] += [new for new in job.operations if new not in stored.operations]
            changed["tasks"] += [new for new in job.tasks if new not in stored.tasks]
            changed["finished_tasks"] += [old for old in stored.tasks if job.task(old.kind) is None]
            changed["reviews"] += [new for new in job.reviews if new not in stored.reviews]
            changed["assets"] += job.assets[len(stored.assets) :]
        changed["inputs"] = [{"job_id": job_id, "input": text} for job_id, text in self.new_inputs.items()]
        changed["timeline"] = self.timeline
        for name, rows in changed.items():
            if rows:
                self.transaction.run(f"write_{name}", rows=as_json(rows))
        if self._events:
            self.transaction.run("write_outbox", rows=list(self._outbox_rows()))
        if changes := list(totals):
            self.transaction.run("add_usage_changes", changes=as_json(changes))
        if self._parked:
            self.transaction.run("park_events", events=as_json(self._parked))
        if erased:
            self.transaction.run("erase_contents", job_ids=erased)
        if fileless:
            self.transaction.run("drop_assets", job_ids=fileless)

    def _outbox_rows(self) -> Iterator[bytes]:
        start = size = 0
        for end, event in enumerate(self._events, 1):
            size += len(event.value)
            if size >= OUTBOX_ROW_BYTES or end == len(self._events):
                yield _encode_events(self._events[start:end])
                start, size = end, 0

    def signal(self, bus: signals.Signals) -> None:
        """Call after the commit. Unchanged tasks count too: a claim may have skipped them under our lock."""
        now = self.transaction.now
        idle_until = now + timedelta(seconds=IDLE_SECONDS)
        soonest: dict[tuple[str, str], datetime] = {}
        topics = set()
        for job in self.jobs.values():
            row = job.row
            if row.group and row.finished_at:
                topics.add(signals.GROUPS)
            if row.user and row.tenant in self.policy_of(row.provider).limited_tenants:
                topics.add(signals.PARKED)
            for task in job.tasks:
                if task.lease_id is None and task.due_at < soonest.get((task.kind, task.provider), idle_until):
                    soonest[task.kind, task.provider] = task.due_at
        for (kind, provider), due_at in soonest.items():
            bus.emit(signals.task_topic(kind, provider), (due_at - now).total_seconds())
        for topic in topics:
            bus.emit(topic)
        if self._events:
            # A job's transitions are delayed, so that they share a Kafka transaction. Anything else goes at once.
            delay = 0 if any(event.stream != "transitions" for event in self._events) else TRANSITION_DELAY_SECONDS
            bus.emit(signals.OUTBOX, delay)
            bus.emit_if_wanted(signals.JOB_MOVED, delay)
