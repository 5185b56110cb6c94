"""One run: a seeded schedule of faults, kept in step with the load, and then the checks."""

import asyncio
import itertools
import math
import random
import re
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from datetime import timedelta
from typing import NamedTuple

from jobrelay.client import AsyncClient, calls
from jobrelay.sim import audit
from jobrelay.sim.audit import Finding
from jobrelay.sim.replicate import ReplicateSim
from jobrelay.sim.traffic import later_jobs
from tests.chaos import money
from tests.chaos.faults import ALONE, LAYOUT, PAUSE_SECONDS_MAX, PROVIDER_CHANCES, Missed, all_faults
from tests.chaos.load import Application
from tests.chaos.losses import loss_faults
from tests.chaos.proxy import Proxy
from tests.chaos.servers import ChaosCluster
from tests.support.relay import MODEL, QUICK, Relay
from tests.support.waiting import eventually

REQUESTS_AT_ONCE = 300
UNSENT_MAX = 2000
FAULT_SECONDS = 2.5  # A fault's share of the run. It sets the load's pace.
STALL_SECONDS = 180
COMPLETED_SHARE_MIN = 0.85
# A copy that was cut short may leave an object after the first sweep. The second comes a minute later.
SETTLE_SECONDS = 90
REVIEW_SECONDS_MAX = 60  # A review that has not closed by itself in this time waits for a person.

TUNING = QUICK | {
    "kafka.partitions": 4,
    "timing.poll_first_with_webhooks_seconds": 8,
    "timing.poll_interval_seconds_max": 5,
    "timing.call_timeout_seconds": 10,
    "timing.missing_grace_seconds": 10,
    "timing.proof_grace_seconds": 2 * PAUSE_SECONDS_MAX,
}
PROVIDER_ENDS = {"succeeded": "completed", "failed": "failed", "canceled": "canceled", "aborted": "canceled"}


class Outcome(NamedTuple):
    findings: list[Finding]
    ends: Counter
    faults: Counter
    provider_faults: Counter
    later_jobs: int
    seconds: float

    @property
    def breaches(self):
        return [breach for finding in self.findings for breach in finding.breaches]


class Run:
    def __init__(
        self, folder, *, jobs, faults, seed, brokers=1, only=None, at_once=2, minutes=math.inf, say=lambda line: None
    ):
        self._folder = folder
        self._job_count, self._fault_count, self._seed, self._broker_count = jobs, faults, seed, brokers
        self._only, self._at_once, self._say = only, at_once, say
        self._stop_at = time.monotonic() + 60 * minutes
        self._struck = Counter()
        self._faults_begun = self._jobs_begun = 0
        self._busy = set()
        self._open_jobs = None
        self._lost_logs = []

    async def outcome(self):
        async with AsyncExitStack() as stack:
            cluster = await stack.enter_async_context(ChaosCluster(self._folder, self._broker_count))
            relay = self._relay = await stack.enter_async_context(Relay(cluster, self._folder, TUNING, 0.3, self._seed))
            relay.configure({"kafka.bootstrap_servers": cluster.bootstrap_servers})
            await relay.use_s3(cluster.s3)
            self._spare = await relay.add_account(
                "spare", ReplicateSim(relay.sim.faults, self._seed + 1, run_seconds=0.3)
            )
            relay.use_file(money.SETTINGS)
            direct = dict(relay.variables)
            relay.configure(cluster.through_proxies(relay.database_url))
            balancer = Proxy(lambda: [node.port for node in relay.nodes if "api" in node.roles], relay.port)
            await stack.enter_async_context(balancer)
            await asyncio.gather(*(relay.spawn(roles, 0) for roles in LAYOUT))
            relay.sim.faults.update(PROVIDER_CHANCES)

            started_at = time.monotonic()
            application = await stack.enter_async_context(Application(relay))
            operator = await stack.enter_async_context(AsyncClient(relay.url, relay.api_key, retry_seconds=600))
            budget = money.budget_for(self._job_count)
            for user in money.CAPPED_USERS:
                await operator.send(calls.set_budget(user, budget, "total"))
            async with asyncio.TaskGroup() as group:
                watching = group.create_task(self._watch())
                await asyncio.gather(
                    group.create_task(self._load(application)), group.create_task(self._strike(cluster, application))
                )
                async with later_jobs(operator, "replicate", MODEL) as later:
                    await eventually(self._none_can_move, 86_400)
                watching.cancel()
            seconds = time.monotonic() - started_at
            await eventually(self._sweeps_keep_up, STALL_SECONDS + seconds / 2)

            self._say("Checking")
            relay.variables = direct
            jobs = [job async for job in operator.each(calls.jobs(limit=1000))]
            findings = [*await self._check(jobs, application), await audit.human_decisions(operator, len(jobs))]
            findings += await money.check(
                relay, self._spare, operator, jobs, self._lost_logs, budget, application, SETTLE_SECONDS
            )
            ends = Counter(job.error.code if job.error else job.state for job in jobs)
            ends["budget_exceeded"] = len(application.refused - {job.request_key for job in jobs})
            findings.append(_whole_load(ends, self._job_count + len(later)))
            return Outcome(findings, ends, self._struck, relay.sim.injected, len(later), seconds)

    async def _load(self, application):
        """Steady, and never far ahead of the faults, so that each of them meets jobs in flight."""
        jobs_per_fault = self._job_count / self._fault_count
        faults_ahead_max = max(0.5, self._fault_count / 100)
        places = asyncio.Semaphore(REQUESTS_AT_ONCE)
        async with asyncio.TaskGroup() as group:
            for number in range(self._job_count):
                while (
                    number > (self._faults_begun + faults_ahead_max) * jobs_per_fault
                    and self._faults_begun < self._fault_count
                ) or number * 0.98 - len(self._relay.sim.bills) > UNSENT_MAX:
                    await asyncio.sleep(0.05)
                if time.monotonic() > self._stop_at:
                    self._job_count, self._fault_count = number, self._faults_begun
                    break
                await places.acquire()
                group.create_task(application.run_job(number)).add_done_callback(lambda _: places.release())
                self._jobs_begun += 1
                if number % 4 == 0:
                    await asyncio.sleep(4 * FAULT_SECONDS / jobs_per_fault)

    async def _strike(self, cluster, application):
        """Faults are dealt from shuffled decks, so that every kind comes up before any comes twice."""
        dice = random.Random(self._seed)
        deck = all_faults(self._relay, cluster) + loss_faults(self._relay, cluster, application, self._lost_logs)
        deck = [fault for fault in deck if self._only is None or re.search(self._only, fault.name)]
        dealt = itertools.chain.from_iterable(dice.sample(deck, len(deck)) for _ in itertools.count())
        places, targets = asyncio.Semaphore(self._at_once), defaultdict(asyncio.Lock)

        async def strike(fault, own_dice):
            try:
                await fault.strike(own_dice)
                self._struck[fault.name] += 1
            except Missed:
                self._faults_begun -= 1
            finally:
                self._busy.remove(fault.target)
                targets[fault.target].release()
                places.release()

        async with asyncio.TaskGroup() as group:
            while self._struck.total() < self._fault_count:
                if self._faults_begun >= min(self._fault_count, self._jobs_begun * self._fault_count / self._job_count):
                    await asyncio.sleep(0.05)
                    continue
                fault = next(dealt)
                await places.acquire()
                while ALONE in self._busy or (fault.target == ALONE and self._busy):
                    await asyncio.sleep(0.05)
                await targets[fault.target].acquire()
                self._busy.add(fault.target)
                self._faults_begun += 1
                self._say(f"fault {self._faults_begun}, at job {self._jobs_begun}, {time.strftime('%X')}: {fault.name}")
                group.create_task(strike(fault, random.Random(dice.random())))

    async def _watch(self):
        """No process may die by itself, and the run may not stand still."""
        progress, moved_at = None, time.monotonic()
        nodes = list(self._relay.nodes)
        while True:
            await asyncio.sleep(1)
            for node in nodes:
                assert node.running or node in self._busy, node.log.read_text()[-5000:]
            # The later jobs would go on for ever beside a job that is stuck, so their bills are no progress.
            now = (
                self._jobs_begun,
                min(len(self._relay.sim.bills), self._job_count),
                self._struck.total(),
                self._open_jobs,
            )
            if now != progress:
                progress, moved_at = now, time.monotonic()
            assert time.monotonic() - moved_at < STALL_SECONDS, f"No progress, with {self._open_jobs} jobs open."

    async def _none_can_move(self):
        [(self._open_jobs,)] = await self._relay.sql(
            "SELECT count(*) FROM jobs WHERE state = ANY('{creating,queued,running}') "
            "AND request_key ~ '^(key-|shadow:)' "
            "AND job_id NOT IN (SELECT job_id FROM reviews WHERE resolution IS NULL AND opened_at < now() - %s)",
            timedelta(seconds=REVIEW_SECONDS_MAX),
        )
        return self._open_jobs == 0

    async def _sweeps_keep_up(self):
        """They fall behind while the load fills the machine, and the promises hold at rest."""
        return not await self._relay.sql(
            "SELECT FROM tasks WHERE kind = 'sweep' AND due_at < now() - '5 s'::interval LIMIT 1"
        )

    async def _check(self, jobs, application):
        relay = self._relay
        kafka, store = relay.settings.kafka, relay.store()
        findings = await audit.from_outside(relay.sim, kafka, store, jobs, SETTLE_SECONDS, self._lost_logs)
        listed = {job.request_key: {job.job_id} for job in jobs}
        lost = [f"{key} was answered with {ids}" for key, ids in application.answers.items() if listed.get(key) != ids]
        wrong = [f"{job.job_id} is {job.state}: {job.error}" for job in jobs if not self._fits_provider(job)]
        audited = await relay.command("audit", "--deep", expect=None)
        logs = sorted(self._folder.glob("node-*.log"))
        return [
            *findings,
            Finding("Creates kept", f"{len(application.answers)} answered keys", lost),
            Finding("Ends true", f"{len(jobs)} ends, against the provider's", wrong),
            Finding("jobrelay audit --deep", "from inside", [audited.stdout] if audited.returncode else []),
            Finding("No crash", f"{len(logs)} logs", [f"a traceback in {it}" for it in logs if _crashed(it)]),
        ]

    def _fits_provider(self, job):
        prediction = self._relay.sim.predictions.get(job.provider_job_id)
        if prediction is None or (job.cancel_requested and job.provider_status not in PROVIDER_ENDS):
            return job.state == "canceled" and job.cancel_requested
        if job.error and job.error.code == "output_expired":
            return prediction.data_removed
        return job.state == PROVIDER_ENDS.get(prediction.status)


def _whole_load(ends, job_count):
    """A system that refused or failed most jobs would keep every other promise."""
    summary = f"{ends.total()} of {job_count} jobs ended, and {ends['completed']} completed"
    is_whole = ends.total() == job_count and ends["completed"] > job_count * COMPLETED_SHARE_MIN
    return Finding("Whole load", summary, [] if is_whole else [summary])


def _crashed(log):
    """Faust logs a traceback when its broker goes away. Our own code must have no cause to."""
    records = re.split(r"\n(?=20|Listening on)", log.read_text())
    return any("Traceback" in it and " jobrelay." in it.partition("\n")[0] for it in records)
