"""Checks the promises from outside: the simulator's bills, the topics and the store. It never reads the ledger."""

import asyncio
import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from jobrelay.client import AsyncClient, calls
from jobrelay.kafka.reader import read_topics
from jobrelay.kafka.topics import COMPLETIONS, EVENTS, TRANSITIONS, topic
from jobrelay.net.tokens import token_in
from jobrelay.schemas.events import Completion, Transition
from jobrelay.schemas.observation import Observation, ProviderEvent
from jobrelay.schemas.states import RANK, State, is_end
from jobrelay.schemas.text import clean_message
from jobrelay.schemas.views import Job
from jobrelay.settings import KafkaSettings
from jobrelay.sim.replicate import ReplicateSim
from jobrelay.storage.base import ObjectMissing, Store

SETTLE_SECONDS = 20
READS_AT_ONCE = 4

# The records that one Kafka cluster holds or held, by stream.
Log = Callable[[str], Iterable[bytes]]


class Finding(NamedTuple):
    promise: str
    summary: str
    breaches: list[str]


class PaidFile(NamedTuple):
    sha256: str
    is_fetchable: bool


class LeftBehind(NamedTuple):
    job_id: str
    is_stopped: bool


class Evidence(NamedTuple):
    bills: Sequence[tuple[str, Any]]  # Provider job id and input. Each job's input must be its own.
    provider_files: Mapping[str, list[PaidFile]]  # By provider job id.
    left_behind: Mapping[str, LeftBehind]  # By provider job id, those whose job was ended before them.
    page_fetches: Mapping[str, int]  # By provider job id, requests for a link that was only part of its answer.
    acknowledged: Counter[tuple[str, str]]  # Webhooks answered with 2xx, by provider job id and status.
    logged: Sequence[tuple[str, Observation]]  # The event log, as each event's source and content.
    states: Mapping[str, list[State]]
    end_sources: Mapping[str, str]  # Provider job id to who told of the end that its job took.
    completions: Sequence[Job]
    objects: Mapping[str, str]  # Key to hash.


def check(jobs: Sequence[Job], evidence: Evidence) -> list[Finding]:
    return [
        _paid_once(jobs, evidence),
        _webhooks_kept(evidence),
        _forward(jobs, evidence),
        _kept(jobs, evidence),
        _announced_once(jobs, evidence),
    ]


def _paid_once(jobs: Sequence[Job], evidence: Evidence) -> Finding:
    by_input = Counter(msgspec.json.encode(job_input, order="sorted").decode() for _, job_input in evidence.bills)
    owned = {job.provider_job_id for job in jobs} | set(evidence.left_behind)
    breaches = [f"billed {count} times: {text}" for text, count in by_input.items() if count > 1]
    breaches += [f"{billed} was billed, and is no job's" for billed, _ in evidence.bills if billed not in owned]
    breaches += [
        f"{billed} runs on, although {it.job_id} has ended"
        for billed, it in evidence.left_behind.items()
        if not it.is_stopped
    ]
    return Finding("P1 paid once", f"{len(jobs)} keys, {len(evidence.bills)} bills", breaches)


def _webhooks_kept(evidence: Evidence) -> Finding:
    logged = Counter((seen.provider_job_id, seen.status) for source, seen in evidence.logged if source == "webhook")
    breaches = [
        f"{job}: an acknowledged {status} webhook is not in the log" for job, status in evidence.acknowledged - logged
    ]
    # A provider job's events share a partition, so a poll wins only if the webhook before it was never applied.
    first_told_by: dict[str, str] = {}
    for source, seen in evidence.logged:
        if is_end(seen.state) and not seen.partial:
            first_told_by.setdefault(seen.provider_job_id, source)
    breaches += [
        f"{job}: its last webhook is in the log, and was never applied"
        for job, source in evidence.end_sources.items()
        if source == "poll" and first_told_by.get(job) == "webhook"
    ]
    return Finding(
        "P2 webhooks kept", f"{evidence.acknowledged.total()} acknowledged, {logged.total()} logged", breaches
    )


def _forward(jobs: Sequence[Job], evidence: Evidence) -> Finding:
    breaches = []
    for job in jobs:
        states = evidence.states.get(job.job_id, [])
        ranks = [RANK[state] for state in states]
        if ranks != sorted(set(ranks)) or states[-1:] != [job.state]:
            breaches.append(f"{job.job_id} is {job.state}, and went through {states}")
    count = sum(map(len, evidence.states.values()))
    return Finding("P3 forward only", f"{count} state changes", breaches)


def _kept(jobs: Sequence[Job], evidence: Evidence) -> Finding:
    erased = {job.job_id for job in jobs if job.erased_at}
    named = {
        asset.key: asset.sha256
        for job in evidence.completions
        if job.job_id not in erased
        for asset in job.output_assets
    }
    breaches = [f"{key} is missing or has other bytes" for key in named if evidence.objects.get(key) != named[key]]
    breaches += [f"{key} is a stray object" for key in evidence.objects if key not in named]
    kept = {asset.sha256 for job in evidence.completions for asset in job.output_assets}
    breaches += [
        f"{billed}: file {index} was paid for and can be fetched, and was not kept"
        for billed, files in evidence.provider_files.items()
        for index, file in enumerate(files)
        if file.is_fetchable and file.sha256 not in kept and billed not in evidence.left_behind
    ]
    breaches += [
        f"{job.job_id} does not account for its provider's files"
        for job in evidence.completions
        if job.state == "completed" and not _accounts_for(job, evidence.provider_files.get(job.provider_job_id or ""))
    ]
    breaches += [
        f"{billed}: a link that was only text was fetched" for billed, count in evidence.page_fetches.items() if count
    ]
    return Finding("P5 files kept", f"{len(named)} files, {len(evidence.objects)} objects, all rehashed", breaches)


def _accounts_for(job: Job, files: list[PaidFile] | None) -> bool:
    """Whether the job has the provider's files in their order and no others, and reports each one that it lacks."""
    kept = [asset.sha256 for asset in job.output_assets]
    return (
        files is not None
        and kept == [file.sha256 for file in files if file.sha256 in kept]
        and len(kept) + len(job.files_lost) == len(files)
    )


def _announced_once(jobs: Sequence[Job], evidence: Evidence) -> Finding:
    announced: defaultdict[str, list[State]] = defaultdict(list)
    for job in evidence.completions:
        announced[job.job_id].append(job.state)
    ends = {job.job_id: [job.state] for job in jobs}
    breaches = [
        f"{job_id} ended as {ends.get(job_id)}, and was announced as {announced.get(job_id)}"
        for job_id in sorted({*ends, *announced})
        if ends.get(job_id) != announced.get(job_id)
    ]
    return Finding("P6 announced once", f"{len(jobs)} jobs, {len(evidence.completions)} completion events", breaches)


def events_in(
    kafka: KafkaSettings, lost_logs: Sequence[Log], stream: str, shape: type[Any]
) -> Iterator[tuple[int, Any]]:
    """Yield each event with its cluster's number. A batch that was open at a loss is in both, and counts once."""

    def current(stream: str) -> Iterator[bytes]:
        return (record.value() or b"" for record in read_topics(kafka, [topic(kafka, stream)]))

    first_in: dict[int, int] = {}
    for cluster, log in enumerate([*lost_logs, current]):
        for value in log(stream):
            with suppress(msgspec.DecodeError):  # The checks report an unreadable event as missing.
                if first_in.setdefault(hash(value), cluster) == cluster:
                    yield cluster, msgspec.json.decode(value, type=shape)


async def gather(
    sim: ReplicateSim, kafka: KafkaSettings, store: Store, lost_logs: Sequence[Log], hashes: dict[str, str]
) -> Evidence:
    """`lost_logs` are those of replaced clusters, oldest first. `hashes` keeps the objects' hashes for a later try."""

    read = partial(events_in, kafka, lost_logs)

    def read_log() -> None:
        for cluster, it in read(EVENTS, ProviderEvent):
            if it.observation:
                logged.append((it.source, it.observation))
                if is_end(it.observation.state):
                    end_logged_in.setdefault(it.observation.provider_job_id, cluster)

    def read_transitions() -> None:
        for cluster, it in read(TRANSITIONS, Transition):
            if not it.job.erased_at or it.state not in states[it.job_id]:  # An erasure repeats a state.
                states[it.job_id].append(it.state)
                # A webhook that was lost with its cluster cannot be applied, so a poll rightly ends its job.
                id = it.job.provider_job_id
                if is_end(it.state) and id and end_logged_in.get(id, cluster) == cluster:
                    end_sources[id] = it.source

    # These are counted before the log is read, so the log must have them all.
    acknowledged = Counter((job, clean_message(status)) for job, status, answer in sim.deliveries if answer == 200)
    states: defaultdict[str, list[State]] = defaultdict(list)
    end_sources: dict[str, str] = {}
    logged: list[tuple[str, Observation]] = []
    end_logged_in: dict[str, int] = {}
    completions = await asyncio.to_thread(lambda: [event.data for _, event in read(COMPLETIONS, Completion)])
    await asyncio.to_thread(read_log)
    await asyncio.to_thread(read_transitions)
    files = {
        id: [PaidFile(sha256, job.is_fetchable(index)) for index, sha256 in enumerate(job.file_sha256s)]
        for id, job in sim.jobs.items()
    }
    fetches = {id: job.page_fetches for id, job in sim.jobs.items()}
    objects = await _hashes(store, hashes)
    left = _left_behind(sim, completions)
    return Evidence(sim.bills, files, left, fetches, acknowledged, logged, states, end_sources, completions, objects)


def _left_behind(sim: ReplicateSim, ended: Sequence[Job]) -> dict[str, LeftBehind]:
    """A cancel, a deadline or `if_uncertain` may end a job that has not heard of its provider job's end."""
    cut_short = {job.job_id: job for job in ended if _was_cut_short(job)}
    by_provider_id = {job.provider_job_id: job for job in cut_short.values()}
    left = {}
    for id, prediction in sim.jobs.items():
        named = cut_short.get((token_in(prediction.webhook) or "").partition(".")[0])
        job = by_provider_id.get(id) or (named if named and named.provider_job_id is None else None)
        if job and job.provider_status not in sim.ends:
            left[id] = LeftBehind(job.job_id, prediction.ended or prediction.cancels > 0)
    return left


def _was_cut_short(job: Job) -> bool:
    if job.error is None:
        return job.state == "canceled" and job.cancel_requested
    return job.error.code == "deadline_exceeded" or (job.error.code == "provider_failed" and not job.provider_job_id)


async def _hashes(store: Store, hashes: dict[str, str]) -> dict[str, str]:
    listed = [key async for key in store.keys("assets/")]
    keys = (key for key in listed if key not in hashes)

    async def hash_some() -> None:
        for key in keys:
            with suppress(ObjectMissing):  # The object may have been swept since it was listed.
                digest = hashlib.sha256()
                async for chunk in store.read(key):
                    digest.update(chunk)
                hashes[key] = digest.hexdigest()

    await asyncio.gather(*(hash_some() for _ in range(READS_AT_ONCE)))
    return {key: hashes[key] for key in listed if key in hashes}


async def human_decisions(client: AsyncClient, job_count: int) -> Finding:
    """Counts the reviews that a person has decided, or would have to. One that closed by itself does not count."""
    reviews = [it for done in (False, True) async for it in client.each(calls.reviews(resolved=done))]
    needed = [review for review in reviews if review.resolution is None or review.resolution.action]
    summary = f"{len(needed) * 10_000 / job_count:.4g} human decisions per 10,000 jobs"
    return Finding("P4 ends by itself", summary, [f"{it.job_id} needs a person: {it.reason}" for it in needed])


async def from_outside(
    sim: ReplicateSim,
    kafka: KafkaSettings,
    store: Store,
    jobs: Sequence[Job],
    settle_seconds: float = SETTLE_SECONDS,
    lost_logs: Sequence[Log] = (),
) -> list[Finding]:
    """The promises hold at rest, so the publisher and the sweeper get a little time to finish."""
    give_up_at = time.monotonic() + settle_seconds
    hashes: dict[str, str] = {}
    while True:
        is_last_try = time.monotonic() > give_up_at
        findings = check(jobs, await gather(sim, kafka, store, lost_logs, hashes))
        if is_last_try or not any(finding.breaches for finding in findings):
            return findings
        await asyncio.sleep(0.5)
