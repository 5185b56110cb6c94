"""Checks the promises from outside: the simulator's bills, the topics and the store. It never reads the ledger."""

import asyncio
import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from jobrelay.kafka.reader import read_topics
from jobrelay.kafka.topics import COMPLETIONS, TRANSITIONS, topic
from jobrelay.schemas.events import Completion, Transition
from jobrelay.schemas.settings import KafkaSettings
from jobrelay.schemas.states import RANK, State
from jobrelay.schemas.views import Job
from jobrelay.sim.replicate import ReplicateSim
from jobrelay.storage.base import ObjectMissing, Store

SETTLE_SECONDS = 20


class Finding(NamedTuple):
    promise: str
    summary: str
    breaches: list[str]


class Evidence(NamedTuple):
    bills: Sequence[tuple[str, Any]]  # Provider job id and input. Each job's input must be its own.
    provider_files: Mapping[str, list[str]]  # Provider job id to its files' hashes.
    states: Mapping[str, list[State]]
    completions: Sequence[Job]
    objects: Mapping[str, str]  # Key to hash.


def check(jobs: Sequence[Job], evidence: Evidence) -> list[Finding]:
    return [
        _paid_once(jobs, evidence),
        _forward(jobs, evidence),
        _kept(jobs, evidence),
        _announced_once(jobs, evidence),
    ]


def _paid_once(jobs: Sequence[Job], evidence: Evidence) -> Finding:
    by_input = Counter(msgspec.json.encode(job_input, order="sorted").decode() for _, job_input in evidence.bills)
    owned = {job.provider_job_id for job in jobs}
    breaches = [f"billed {count} times: {text}" for text, count in by_input.items() if count > 1]
    breaches += [f"{billed} was billed, and is no job's" for billed, _ in evidence.bills if billed not in owned]
    return Finding("P1 paid once", f"{len(jobs)} keys, {len(evidence.bills)} bills", breaches)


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
    breaches += [
        f"{job.job_id} lacks its provider's files"
        for job in evidence.completions
        if job.state == "completed"
        and [asset.sha256 for asset in job.output_assets] != evidence.provider_files.get(job.provider_job_id or "")
    ]
    return Finding("P5 files kept", f"{len(named)} files, {len(evidence.objects)} objects, all rehashed", breaches)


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


async def gather(sim: ReplicateSim, kafka: KafkaSettings, store: Store) -> Evidence:
    def read(stream: str, shape: type[Any]) -> list[Any]:
        return [msgspec.json.decode(it.value() or b"", type=shape) for it in read_topics(kafka, [topic(kafka, stream)])]

    completions = [event.data for event in await asyncio.to_thread(read, COMPLETIONS, Completion)]
    states: defaultdict[str, list[State]] = defaultdict(list)
    for transition in await asyncio.to_thread(read, TRANSITIONS, Transition):
        if not transition.job.erased_at or transition.state not in states[transition.job_id]:  # Not a tombstone.
            states[transition.job_id].append(transition.state)
    objects = {}
    for key in [key async for key in store.keys("assets/")]:
        digest = hashlib.sha256()
        try:
            async for chunk in store.read(key):
                digest.update(chunk)
        except ObjectMissing:
            continue  # Swept since it was listed.
        objects[key] = digest.hexdigest()
    files = {prediction.id: list(prediction.file_sha256s) for prediction in sim.predictions.values()}
    return Evidence(sim.bills, files, states, completions, objects)


async def from_outside(sim: ReplicateSim, kafka: KafkaSettings, store: Store, jobs: Sequence[Job]) -> list[Finding]:
    """The promises hold at rest, so the publisher and the sweeper get a little time to finish."""
    give_up_at = time.monotonic() + SETTLE_SECONDS
    while True:
        findings = check(jobs, await gather(sim, kafka, store))
        if not any(finding.breaches for finding in findings) or time.monotonic() > give_up_at:
            return findings
        await asyncio.sleep(0.5)
