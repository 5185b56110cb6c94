"""Checks a live installation by comparing its ledger, topics and store. It changes nothing.

The three are read one after another while jobs move, so each suspicion is checked again before it is reported.
"""

import asyncio
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from datetime import datetime, timedelta

from msgspec import Struct

from jobrelay.kafka.identity import describe_topics
from jobrelay.kafka.reader import Stage, whole_since
from jobrelay.kafka.topics import TRANSITIONS, completion_topic, topic
from jobrelay.ledger import auditing, files, fit, outbox
from jobrelay.ledger.database import Database
from jobrelay.ledger.recovery import orphans, standings
from jobrelay.operations.audit_evidence import Evidence, Published, announcing_topics
from jobrelay.schemas.names import JOB_ID_PATTERN
from jobrelay.schemas.records import AssetRow, JobRecord
from jobrelay.schemas.states import RANK
from jobrelay.settings import Settings
from jobrelay.storage.base import ObjectMissing, Store

CLOCK_MARGIN = timedelta(minutes=1)
READS_AT_ONCE = 8
_MOVING_TASKS = ("after", "submit", "lookup", "poll", "copy")
_RANKS = {str(state): rank for state, rank in RANK.items()}


class Breach(Struct, frozen=True):
    promise: str
    job_id: str | None
    detail: str


class Summary(Struct, kw_only=True):
    breaches: int = 0
    jobs: int = 0
    open_jobs: int = 0
    files: int = 0
    files_rehashed: int = 0
    jobs_with_unpublished_events: int = 0
    objects_being_copied_or_swept: int = 0
    dead_letters: int = 0
    topics_whole_since: datetime | None = None  # None if retention has taken nothing.
    topics_lost: dict[str, datetime] = {}  # When the loss of each was recorded.


class Audit:
    def __init__(
        self, settings: Settings, database: Database, store: Store, report: Callable[[Breach], None], *, deep: bool
    ) -> None:
        self._settings = settings
        self._database = database
        self._store = store
        self._report = report
        self._deep = deep
        self._summary = Summary()
        self._lost_at: dict[str, datetime] = {}

    async def run(self, since: datetime | None, stage: Stage) -> Summary:
        database, summary = self._database, self._summary
        settled_before = await auditing.settled_before(database)
        topics = await self._check_topics(settled_before)
        with closing(Evidence()) as evidence:
            await evidence.read_events(self._settings, database, topics, since and since - CLOCK_MARGIN, stage)
            summary.topics_whole_since = await asyncio.to_thread(whole_since, self._settings.kafka, topics)
            await evidence.list_objects(self._store)
            advance = stage("Jobs", None)
            async for jobs in auditing.job_pages(database, since):
                published = evidence.take_events([job.row.job_id for job in jobs])
                for job in jobs:
                    self._check_job(job, published[job.row.job_id], settled_before)
                await self._check_files([asset for job in jobs for asset in job.assets], evidence)
                advance(len(jobs))
            async for uploads in auditing.upload_pages(database, since):
                await self._check_files(uploads, evidence)
            await self._check_what_is_left(evidence)
        for partition, first, last, at in await auditing.log_gaps(database, since):
            lost = f"offsets {first} to {last} of partition {partition}"
            self._breach("P2", None, f"Provider events expired unread, {lost}, as noticed at {at:%Y-%m-%d %H:%M}Z.")
        for provider, provider_job_id in await orphans(database):
            self._breach("P1", None, f"{provider} has the job {provider_job_id}, which we sent and a failover lost.")
        for tenant, counted, billed in await auditing.wrong_totals(database) if since is None else ():
            self._breach("P8", None, f"The usage totals of {tenant} are {counted}, and its jobs' bills are {billed}.")
        if reason := await outbox.halted(database):
            self._breach("P6", None, f"The publisher is halted: {reason}")
        summary.dead_letters = await auditing.count_dead_letters(database)
        return summary

    async def _check_topics(self, now: datetime) -> list[str]:
        """Report a lost or closed topic once, and not for each job that it lacks. Returns the topics to read."""
        found = await asyncio.to_thread(describe_topics, self._settings)
        self._summary.topics_lost = await fit.lost_topics(self._database)
        if replaced := found.replaced(await fit.topic_ids(self._database)):
            self._breach(
                "P6", None, f"These topics were replaced, and that is not yet recorded: {', '.join(replaced)}."
            )
        for name in sorted(found.closed):
            self._breach("P6", None, f"The topic {name} is missing or forbidden, so its completions wait.")
        self._lost_at = self._summary.topics_lost | dict.fromkeys([*replaced, *found.closed], now)
        return announcing_topics(self._settings, found.closed)

    def _breach(self, promise: str, job_id: str | None, detail: str) -> None:
        self._summary.breaches += 1
        self._report(Breach(promise, job_id, detail))

    def _check_job(self, job: JobRecord, published: Published, settled_before: datetime) -> None:
        summary, finished_at = self._summary, job.row.finished_at
        summary.jobs += 1
        summary.open_jobs += finished_at is None
        summary.jobs_with_unpublished_events += published.has_unpublished
        must_be_announced = (
            finished_at is not None
            and finished_at < settled_before
            and not published.has_unpublished
            and (summary.topics_whole_since is None or finished_at > summary.topics_whole_since + CLOCK_MARGIN)
        )

        def must_be_in(name: str) -> bool:
            lost_at = self._lost_at.get(name)
            return must_be_announced and not (lost_at and finished_at and finished_at <= lost_at)

        needs_transition = must_be_in(topic(self._settings.kafka, TRANSITIONS))
        needs_completion = must_be_in(completion_topic(self._settings, job.row.tenant, job.row.route))
        for promise, detail in _broken_promises(job, published, needs_transition, needs_completion):
            self._breach(promise, job.row.job_id, detail)

    async def _check_files(self, assets: Sequence[AssetRow], evidence: Evidence) -> None:
        listed = evidence.take_objects([asset.key for asset in assets])
        self._summary.files += len(assets)
        queue = (asset for asset in assets if self._deep or asset.key not in listed)

        async def check_some() -> None:
            for asset in queue:
                problem = await self._problem_with(asset)
                if problem and await files.assets(self._database, [asset.asset_id]):  # Or it was erased meanwhile.
                    self._breach("P5", asset.job_id, f"{asset.asset_id} {problem}: {asset.key}")

        await asyncio.gather(*(check_some() for _ in range(READS_AT_ONCE)))

    async def _problem_with(self, asset: AssetRow) -> str | None:
        if not self._deep:
            return None if await self._exists(asset.key) else "is not in the store"
        digest, size = hashlib.sha256(), 0
        try:
            async for chunk in self._store.read(asset.key):
                digest.update(chunk)
                size += len(chunk)
        except ObjectMissing:
            return "is not in the store"
        self._summary.files_rehashed += 1
        return None if (digest.hexdigest(), size) == (asset.sha256, asset.size) else "has other bytes than were copied"

    async def _exists(self, key: str) -> bool:
        try:
            async for _ in self._store.read(key, 0, 1):
                pass
        except ObjectMissing:
            return False
        return True

    async def _check_what_is_left(self, evidence: Evidence) -> None:
        for job_ids in evidence.job_ids_left():
            for job_id in sorted(set(job_ids) - set(await standings(self._database, job_ids))):
                self._breach("P6", job_id[:80], "It has events in the topics, and is not in the ledger.")
        for keys in evidence.keys_left():
            for key, standing in (await auditing.object_standings(self._database, keys)).items():
                self._summary.objects_being_copied_or_swept += standing == "in_hand"
                if standing == "stray" and await self._exists(key):
                    owner = re.search(JOB_ID_PATTERN, key)
                    self._breach("P5", owner and owner[0], f"The ledger does not name this object: {key}")


def _broken_promises(
    job: JobRecord, published: Published, needs_transition: bool, needs_completion: bool
) -> Iterator[tuple[str, str]]:
    row = job.row
    paid = {it.resource_id for it in job.operations if it.kind == "create" and it.resource_id and not it.borrowed}
    paid |= {review.subject for review in job.reviews if review.reason == "duplicate"}
    if len(paid) > 1:
        yield "P1", f"It has {len(paid)} provider jobs: {', '.join(sorted(paid))}."

    ranks = [_RANKS.get(state, -1) for state in published.states]
    is_forward = ranks == sorted(set(ranks)) and all(0 <= rank <= RANK[row.state] for rank in ranks)
    if not is_forward or (needs_transition and published.states[-1:] != [row.state]):
        yield "P3", f"It is {row.state}, and its published states are: {', '.join(published.states) or 'none'}."

    is_in_review = any(review.resolution is None for review in job.reviews)
    if row.finished_at is None and not is_in_review and not any(task.kind in _MOVING_TASKS for task in job.tasks):
        yield "P4", f"It is {row.state}, with no due time, lease or open review."

    if row.rule_error and job.tasks:
        yield "P4", f"It is {row.state}, and cannot go on: {row.rule_error}."

    if row.shadow_of:
        if published.ends:
            yield "P6", "It is a shadow, and has a completion event."
    elif published.ends != [row.state] and (published.ends or needs_completion):
        yield "P6", f"It is {row.state}, and its completion events are: {', '.join(published.ends) or 'none'}."
