"""Drives `decide` with facts in any order, any number of times, from workers whose leases may be long lost."""

from contextlib import suppress
from copy import deepcopy
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import get_args

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from jobrelay.lifecycle import facts
from jobrelay.lifecycle.decide import begin, decide
from jobrelay.lifecycle.draft import Policy
from jobrelay.lifecycle.rules.canceling import next_cancel
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import AssetRow, Candidate, Copied, FileCopy, JobRow, Target, Trouble, WebhookFilter
from jobrelay.schemas.render import render_job
from jobrelay.schemas.states import BLOCKING, RANK, is_end
from jobrelay.settings import TimingSettings

JOB = "job_01ARZ3NDEKTSV4RRFFQ69G5FAV"
START = datetime(2030, 1, 1, tzinfo=UTC)
POLICY = Policy(TimingSettings(), deadline_seconds=3600, has_webhooks=True)


def new_job(policy=POLICY, **fields):
    row = JobRow(
        job_id=JOB,
        tenant="default",
        key_kind="caller",
        request_key="k",
        request_hash="h",
        provider="p",
        model="m",
        created_at=START,
        **fields,
    )
    return begin(row, policy)


REPORTS = st.sampled_from(
    [
        {"status": "starting", "state": "queued"},
        {"status": "processing", "state": "running"},
        {"status": "succeeded", "state": "completed", "output": '"x"'},
        {"status": "succeeded", "state": "completed", "partial": True},
        {"status": "succeeded", "state": "completed", "output_removed": True},
        {"status": "failed", "state": "failed"},
        {"status": "failed", "state": "failed", "output": '"x"'},
        {"status": "canceled", "state": "canceled"},
        {"status": "odd"},
        {"status": "starting", "state": "queued", "handle": "https://status"},
        {"status": "processing", "state": "running", "output_chars": 5},
        {"status": "unconfirmed", "state": "running", "unconfirmed": True},
    ]
)


ASSET = AssetRow(
    asset_id="ast_1", job_id=JOB, tenant="default", position=None, key="k", content_type="image/png", size=1, sha256=""
)
FILE_RESULTS = [
    (*kept, FileCopy("$[1]", None, trouble, "why"))
    for trouble in get_args(Trouble)
    for kept in ((), (FileCopy("$[0]", ASSET),))
] + [(FileCopy("$[0]", ASSET),)]


def seen(attempt, report, twin=False):
    return Observation(f"p{attempt}{'-twin' if twin else ''}", **report)


def healthy_answer(kind, lease, job):
    attempt, done = job.row.attempt, {"status": "succeeded", "state": "completed", "output": '"x"'}
    match kind:
        case "after":
            return facts.EarlierJobSeen(JOB, lease, "completed", True)
        case "submit":
            return facts.CreateAccepted(JOB, lease, attempt, seen(attempt, done))
        case "lookup":
            unsettled = [op for op in job.operations if op.leads or op.uncertain_since]
            proofs = {op: tuple(lead.observation for lead in op.leads) for op in unsettled}
            return facts.LookedUp(JOB, lease, tuple(facts.Finding(op.attempt, proofs[op]) for op in unsettled))
        case "poll":
            return facts.Polled(JOB, lease, seen(attempt, {"status": "processing", "state": "running"}))
        case "cancel":
            return facts.CancelAnswered(JOB, lease, next_cancel(job.operations).attempt, None)
        case "copy":
            return facts.FilesCopied(JOB, lease, Copied(FILE_RESULTS[-1], output='"ours"'))
        case "progress":
            return facts.ProgressSent(JOB, lease, job.row.webhook.start_is_due)
        case "notify":
            return facts.CallbackAnswered(JOB, lease, "", True)
    return facts.Swept(JOB, lease)


class AnyOrder(RuleBasedStateMachine):
    @initialize(
        deadline=st.sampled_from([None, 100]),
        after=st.sampled_from([None, "job_earlier"]),
        route=st.sampled_from([None, (Target("p", "m"), Target("q", "n"), Target("r", "o"))]),
        has_webhook=st.booleans(),
        can_read=st.sampled_from([True, True, False]),
        if_uncertain=st.sampled_from([None, "fail", "resend"]),
    )
    def start(self, deadline, after, route, has_webhook, can_read, if_uncertain):
        self.policy = replace(POLICY, can_read=can_read)
        webhook = {"callback_url": "https://caller/", "webhook": WebhookFilter(("start", "output", "completed"))}
        changes = new_job(
            self.policy,
            deadline_seconds=deadline,
            after=after,
            targets=route,
            if_uncertain=if_uncertain,
            **(webhook if has_webhook else {}),
        )
        self.may_be_sent = after is None
        self.job, self.timeline, self.now = changes.job, list(changes.timeline), START
        self.leases, self.past, self.published = [], [], []
        self.may_exist = set()  # Attempts with a create that was sent and not shown to have failed.

    def apply(self, fact):
        before, untouched = self.job, deepcopy(self.job)
        changes = decide(before, fact, self.now, self.policy)
        assert before == untouched, "decide changed its argument"
        self.job = changes.job
        self.timeline += changes.timeline
        self.past.append(fact)
        self.published += [(self.job, entry.state) for entry in changes.timeline if entry.state]
        old, new = before.row, self.job.row
        if old.finished_at and not isinstance(fact, facts.Erased):
            assert (old.state, old.error, old.output, old.finished_at) == (
                new.state,
                new.error,
                new.output,
                new.finished_at,
            )
        if old.latch:
            assert (new.latch.state, new.latch.at) == (old.latch.state, old.latch.at)
        assert old.provider_job_id in (None, new.provider_job_id)
        # A webhook that names a later attempt shows a resend which the ledger has forgotten.
        is_told = isinstance(fact, facts.ReviewResolved | facts.Observed)
        if new.attempt > old.attempt and not is_told and old.if_uncertain != "resend":
            assert any(it.is_absent and it.attempt == old.attempt for it in fact.findings), "it was resent on a guess"
        if new.provider != old.provider:
            assert new.attempt == 1 and not self.may_exist, "it fell back from a provider that may hold its job"
            assert new.targets == old.targets[1:]
        assert all(op.handle in (None, self.job.create(op.attempt).handle) for op in before.operations)

    @rule(seconds=st.sampled_from([1, 16, 130, 700, 90_000]))
    def time_passes(self, seconds):
        self.now += timedelta(seconds=seconds)

    @precondition(lambda self: self.job.tasks)
    @rule(data=st.data(), answer_at_once=st.booleans())
    def claim(self, data, answer_at_once):
        task = data.draw(st.sampled_from(self.job.tasks))
        self.now = max(self.now, task.due_at)
        lease = f"lease{len(self.past)}"
        self.apply(facts.Claimed(JOB, task.kind, lease))
        if any(task.lease_id == lease for task in self.job.tasks):
            if task.kind == "submit":
                assert self.job.row.attempt not in self.may_exist, "a create was sent twice"
                assert self.may_be_sent and not self.job.row.cancel_requested
                self.may_exist.add(self.job.row.attempt)
            self.leases.append((task.kind, lease, self.job))
            if answer_at_once:
                self.answer(data, self.leases.pop())

    @precondition(lambda self: self.leases)
    @rule(data=st.data())
    def a_worker_answers(self, data):
        self.answer(data, self.leases.pop(data.draw(st.integers(0, len(self.leases) - 1))))

    def answer(self, data, held):
        kind, lease, then = held
        attempt, report = then.row.attempt, data.draw(REPORTS)
        candidate = Candidate(f"p{attempt}", "starting", "alike")
        answers = {
            "submit": lambda: [
                facts.CreateAccepted(JOB, lease, attempt, seen(attempt, report)),
                facts.CreateUncertain(JOB, lease, "timeout"),
                facts.CreateNotSent(JOB, lease, "429"),
                facts.CreateNotSent(JOB, lease, "402", account_held=True, by_provider=True),
                facts.CreateRefused(JOB, lease, "422"),
                facts.CreateRefused(JOB, lease, "nothing at that path", "earlier_job_failed"),
                facts.EarlierJobSuperseded(JOB, lease, "job_earlier"),
            ],
            "after": lambda: [
                facts.EarlierJobSeen(JOB, lease, state, waited)
                for state in ("completed", "running", "failed", None)
                for waited in (True, False)
            ],
            "progress": lambda: [facts.ProgressSent(JOB, lease, then.row.webhook.start_is_due)],
            "notify": lambda: [facts.CallbackAnswered(JOB, lease, "", delivered) for delivered in (True, False)],
            "lookup": lambda: [
                facts.LookedUp(
                    JOB, lease, tuple(finding(op) for op in then.operations if op.leads or op.uncertain_since)
                )
                for finding in (
                    lambda op: facts.Finding(op.attempt),
                    lambda op: facts.Finding(op.attempt, has_list=False),
                    lambda op: facts.Finding(op.attempt, is_absent=True, uncertain_since=op.uncertain_since),
                    lambda op: facts.Finding(op.attempt, proofs=(seen(op.attempt, report),)),
                    lambda op: facts.Finding(op.attempt, candidates=(candidate, candidate)),
                    lambda op: facts.Finding(op.attempt, false_leads=(Candidate(f"p{op.attempt}", "x", "other"),)),
                    lambda op: facts.Finding(op.attempt, error="503", is_outage=True),
                )
            ],
            "poll": lambda: [
                facts.Polled(JOB, lease, seen(attempt, report)),
                facts.Polled(JOB, lease, seen(attempt, report), progress=1, was_followed=True),
                facts.Awaited(JOB, 15),
                facts.Polled(JOB, lease, None, "404", is_missing=True),
            ],
            "cancel": lambda: [
                facts.CancelAnswered(JOB, lease, target.attempt, answer, None if answer else "409")
                for target in [next_cancel(then.operations)]
                for answer in (seen(target.attempt, report), None)
            ],
            "copy": lambda: [
                facts.FilesCopied(JOB, lease, Copied()),
                *(facts.FilesCopied(JOB, lease, Copied(files, output="[null]")) for files in FILE_RESULTS),
            ],
            "sweep": lambda: [facts.Swept(JOB, lease)],
        }[kind]()
        fact = data.draw(st.sampled_from([*answers, facts.Postponed(JOB, lease, "outage")]))
        if isinstance(fact, facts.CreateNotSent | facts.CreateRefused | facts.EarlierJobSuperseded):
            self.may_exist.discard(attempt)
        self.may_be_sent |= isinstance(fact, facts.EarlierJobSeen) and fact.state == "completed"
        self.apply(fact)

    @rule(report=REPORTS, attempt=st.integers(1, 2), twin=st.sampled_from([False, False, True]), polled=st.booleans())
    def event(self, report, attempt, twin, polled):
        self.apply(facts.Observed(JOB, seen(attempt, report, twin), "poll" if polled else "webhook", attempt, True))

    @rule(report=REPORTS, output_changed=st.booleans())
    def replay(self, report, output_changed):
        attempt, duplicates = self.job.row.attempt, self.job.row.duplicates
        self.apply(facts.Replayed(JOB, seen(attempt, report), "webhook", attempt, True, output_changed=output_changed))
        assert self.job.row.duplicates == duplicates

    @precondition(lambda self: self.published)
    @rule()
    def a_backup_of_the_new_job_is_recovered(self):
        """It comes to the last state that was published, and sends nothing."""
        restored = new_job(self.policy, after=self.job.row.after).job
        for job, state in self.published:
            restored = decide(restored, facts.Recovered(JOB, job.row, state, job.assets), self.now, self.policy).job
        restored = decide(restored, facts.MayHaveBeenSent(JOB), self.now, self.policy).job
        assert (restored.row.state, restored.row.finished_at) == (self.job.row.state, self.job.row.finished_at)
        assert not restored.task("submit") and not restored.task("after")
        assert restored.row.finished_at or restored.task("poll") or restored.task("lookup")

    @precondition(lambda self: self.job.tasks)
    @rule(data=st.data())
    def a_rule_raises_at_a_claim(self, data):
        claim = facts.Claimed(JOB, data.draw(st.sampled_from(self.job.tasks)).kind, "lost")
        self.apply(facts.RuleFailed(JOB, claim, "ZeroDivisionError"))

    @rule(
        fact=st.sampled_from(
            [facts.CancelRequested(JOB), facts.PollRequested(JOB), facts.Superseded(JOB, 2), facts.KeyReused(JOB, "x")]
        )
    )
    def caller(self, fact):
        self.apply(fact)

    @precondition(lambda self: self.job.row.targets)
    @rule(provider=st.sampled_from("pq"))
    def an_account_refuses(self, provider):
        self.apply(facts.AccountRefuses(JOB, provider, "402"))

    @precondition(lambda self: len(self.past) > 10)
    @rule()
    def erase(self):
        self.apply(facts.Erased(JOB, "api"))

    @precondition(lambda self: self.job.task("after") or self.job.task("submit"))
    @rule()
    def restore(self):
        self.may_exist.add(self.job.row.attempt)
        self.apply(facts.MayHaveBeenSent(JOB))
        assert not self.job.task("after") and not self.job.task("submit")

    @precondition(lambda self: self.job.reviews)
    @rule(data=st.data(), action=st.sampled_from(["bind", "resend", "fail", "dismiss"]), report=REPORTS)
    def operator(self, data, action, report):
        review = data.draw(st.sampled_from(self.job.reviews))
        read = seen(self.job.row.attempt, report) if action == "bind" else None
        with suppress(Refusal):
            self.apply(facts.ReviewResolved(JOB, review.review_id, action, "someone", "because", read))

    @precondition(lambda self: self.past)
    @rule(data=st.data())
    def again(self, data):
        fact = data.draw(st.sampled_from(self.past))
        if not isinstance(fact, facts.Claimed):  # Each claim has a new lease id.
            with suppress(Refusal):
                self.apply(fact)

    def teardown(self):
        """Once the faults stop, the job ends with no person, even at a provider that tells nothing more."""
        if not hasattr(self, "job"):
            return
        row = self.job.row
        if (row.superseded or row.after) and not (row.deadline_seconds or row.finished_at):
            self.apply(facts.CancelRequested(JOB))  # It may be waiting, unpaid, for its owner's word.
        for _ in range(5000):
            if not self.job.tasks:
                break
            task = min(self.job.tasks, key=lambda task: task.due_at)
            self.now, lease = max(self.now, task.due_at), f"lease{len(self.past)}"
            self.apply(facts.Claimed(JOB, task.kind, lease))
            if any(it.lease_id == lease for it in self.job.tasks):
                self.apply(healthy_answer(task.kind, lease, self.job))
        assert self.job.row.finished_at and not self.job.tasks

    @invariant()
    def states_go_forward_to_one_end(self):
        states = [entry.state for entry in self.timeline if entry.state]
        ranks = [RANK[state] for state in states]
        assert ranks == sorted(set(ranks))
        assert states[-1] == self.job.row.state

    @invariant()
    def an_open_job_has_a_due_time_or_a_review(self):
        job = self.job
        moving = {task.kind for task in job.tasks} & {"after", "submit", "lookup", "poll", "copy"}
        blocked = [review for review in job.reviews if not review.resolution and review.reason in BLOCKING]
        if job.row.finished_at:
            has_bills = job.row.billing and job.row.billing.bills  # Their amounts are read after the end too.
            assert moving <= ({"lookup", "poll"} if has_bills else {"lookup"}) and not blocked
        else:
            assert moving or blocked
        assert (render_job(job, "http://x").waiting is None) == bool(job.row.finished_at)

    @invariant()
    def the_ledger_would_accept_it(self):
        row = self.job.row
        assert is_end(row.state) == bool(row.finished_at)
        assert bool(row.error) == (row.state == "failed")
        assert row.provider_job_id or row.state in ("creating", "failed", "canceled")
        assert row.state != "completed" or row.latch.state == "completed"
        for operation in self.job.operations:
            assert operation.resource_id or operation.state not in ("accepted", "confirmed")
            assert not operation.uncertain_since or (operation.sent_at and not operation.resource_id)

    @invariant()
    def all_of_its_work_is_with_one_account(self):
        assert {it.provider for it in (*self.job.tasks, *self.job.operations)} == {self.job.row.provider}

    @invariant()
    def an_erased_job_keeps_no_content_and_calls_nobody(self):
        job, row = self.job, self.job.row
        if row.erased_at:
            assert row.finished_at and not (row.output or job.reviews or job.task("notify") or job.task("progress"))
            assert not any(lead.observation.output for operation in job.operations for lead in operation.leads)

    @invariant()
    def a_provider_job_that_nobody_wants_is_canceled(self):
        row = self.job.row
        cancels = {operation.attempt for operation in self.job.operations if operation.kind == "cancel"}
        for operation in self.job.operations:
            unwanted = row.finished_at or row.cancel_requested or operation.attempt < row.attempt
            if operation.kind == "create" and operation.state == "accepted" and unwanted:
                assert operation.attempt in cancels
        assert not next_cancel(self.job.operations) or self.job.task("cancel")


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=400, stateful_step_count=40)


def count_polls(policy, seconds):
    job = decide(new_job(policy).job, facts.Claimed(JOB, "submit", "s"), START, policy).job
    running = seen(1, {"status": "processing", "state": "running"})
    job = decide(job, facts.CreateAccepted(JOB, "s", 1, running), START, policy).job
    times = []
    while (now := job.task("poll").due_at) < START + timedelta(seconds=seconds):
        times.append((now - START).total_seconds())
        job = decide(job, facts.Claimed(JOB, "poll", "p"), now, policy).job
        job = decide(job, facts.Polled(JOB, "p", running), now, policy).job
    return times


def test_the_polls_of_a_half_hour_job_number_in_the_tens():
    for has_webhooks in (True, False):
        times = count_polls(Policy(TimingSettings(), 86_400, has_webhooks), 1800)
        assert 10 <= len(times) < 60
        assert times[0] <= 30
        assert max(later - earlier for earlier, later in pairwise(times)) <= 120
