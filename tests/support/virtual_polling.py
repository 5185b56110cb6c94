"""Runs jobs through `decide` in virtual time, to count their status reads and time their lag."""

import heapq
import itertools
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from random import Random
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from jobrelay.lifecycle import facts
from jobrelay.lifecycle.decide import begin, decide
from jobrelay.lifecycle.draft import Policy
from jobrelay.lifecycle.run_times import Outlook, RunTimes, Samples
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import JobRow
from jobrelay.settings import TimingSettings

START = datetime(2030, 1, 1, tzinfo=UTC)
SURVEY_SECONDS = 2
RUNNING, DONE = Observation("p", "processing", "running"), Observation("p", "succeeded", "completed")


class Plan(NamedTuple):
    starts_at: float
    run_seconds: float
    model: str = "m"
    is_awaited: bool = False
    shows_progress: bool = False


class Result(NamedTuple):
    lag: float
    reads: float


def mean(results):
    return Result(*map(fmean, zip(*results, strict=True)))


class Account:
    """Due reads take turns within its limit, and a survey renews its outlook. No webhook arrives."""

    def __init__(self, reads_per_second=1000, *, has_webhooks=False, keeps_seconds=None, **timing):
        self.policy = Policy(TimingSettings(**timing), 86_400, has_webhooks, keeps_seconds=keeps_seconds)
        self.reads_per_second = reads_per_second
        self._samples = defaultdict(Samples)
        self._run_times = {}
        self._ended = defaultdict(list)
        self._chance = Random(0)
        self._numbers = itertools.count()
        self._learned_at = defaultdict(float)
        self._now = self._free_at = self._surveyed_at = 0
        self._open = self._awaited = 0

    def learn(self, model, seconds):
        self._ended[model] += seconds

    def run(self, plans):
        """Each plan's result, in order. Their starts count from the end of the last run."""
        plans = [plan._replace(starts_at=self._now + plan.starts_at) for plan in plans]
        starts = sorted((plan.starts_at, place, None) for place, plan in enumerate(plans))
        results, awaited, others = [None] * len(plans), [], []
        while starts or awaited or others:
            # The earliest event comes next. Where reads wait for the limit, an awaited one goes first.
            self._now, _, queue = min(
                (max(it[0][0], 0 if it is starts else self._free_at), rank, it)
                for rank, it in enumerate((starts, awaited, others))
                if it
            )
            _, place, job = heapq.heappop(queue)
            plan = plans[place]
            self._survey()
            if job is None:
                job = self._create(plan)
            else:
                self._free_at = self._now + 1 / self.reads_per_second
                reads, job = job.task("poll").tries + 1, self._read(job, plan)
                if job.row.finished_at:
                    results[place] = Result(self._now - plan.starts_at - plan.run_seconds, reads)
                    continue
            poll = job.task("poll")
            heapq.heappush(awaited if poll.is_awaited else others, ((poll.due_at - START).total_seconds(), place, job))
        return results

    def _apply(self, job, fact, *fields, **named):
        now = START + timedelta(seconds=self._now)
        return decide(job, fact(job.row.job_id, *fields, **named), now, self.policy).job

    def _create(self, plan):
        names = dict.fromkeys(("tenant", "request_key", "request_hash", "provider"), "x")
        job_id, now = f"job_{next(self._numbers)}", START + timedelta(seconds=self._now)
        job = begin(
            JobRow(job_id=job_id, key_kind="caller", model=plan.model, created_at=now, **names), self.policy
        ).job
        job = self._apply(self._apply(job, facts.Claimed, "submit", "s"), facts.CreateAccepted, "s", 1, RUNNING)
        self._open, self._awaited = self._open + 1, self._awaited + plan.is_awaited
        return self._apply(job, facts.Awaited, 86_400) if plan.is_awaited else job

    def _read(self, job, plan):
        job, done = self._apply(job, facts.Claimed, "poll", "p"), (self._now - plan.starts_at) / plan.run_seconds
        if done < 1:
            return self._apply(job, facts.Polled, "p", RUNNING, progress=done if plan.shows_progress else None)
        job = self._apply(job, facts.Observed, DONE, "poll", 1)
        if job.row.run_seconds is not None:
            self.learn(plan.model, [job.row.run_seconds])
        self._open, self._awaited = self._open - 1, self._awaited - plan.is_awaited
        return job

    def _survey(self):
        if self._now < self._surveyed_at + SURVEY_SECONDS:
            return
        self._surveyed_at = self._now
        while self._ended:
            model, seconds = self._ended.popitem()
            self._samples[model].add(seconds, self._now - self._learned_at[model], self._chance)
            self._learned_at[model] = self._now
            if known := RunTimes.of(self._samples[model].seconds):
                self._run_times[model] = known
        outlook = Outlook.of(self._run_times, self.reads_per_second, self._open, self._awaited)
        self.policy = replace(self.policy, outlook=outlook)
