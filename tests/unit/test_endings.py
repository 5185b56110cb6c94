"""A deadline or a cancel ends a job whatever it waits on, and an uncertain create is settled without a person."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from jobrelay.lifecycle import facts
from jobrelay.lifecycle.decide import adopt, decide
from jobrelay.lifecycle.rules.sending import result_to_refetch
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import Candidate, Copied, FileCopy
from jobrelay.schemas.render import render_job
from tests.unit.test_decide import ASSET, JOB, POLICY, START, new_job

RUNNING = Observation("p1", "processing", "running")
DONE = Observation("p1", "succeeded", "completed", output='["a"]')


class Story:
    """One job, and a clock."""

    def __init__(self, **fields):
        self.job, self.now = new_job(**fields).job, START

    def apply(self, fact):
        self.job = decide(self.job, fact, self.now, POLICY).job
        return self

    def claim(self, kind):
        self.now = max(self.now, self.job.task(kind).due_at)
        return self.apply(facts.Claimed(JOB, kind, kind))

    def accepted(self, seen=RUNNING):
        return self.claim("submit").apply(facts.CreateAccepted(JOB, "submit", self.job.row.attempt, seen))

    def uncertain(self):
        return self.claim("submit").apply(facts.CreateUncertain(JOB, "submit", "503"))

    def look_up(self, attempt=None, **finding):
        attempt = attempt or self.job.row.attempt
        found = facts.Finding(attempt, uncertain_since=self.job.create(attempt).uncertain_since, **finding)
        return self.claim("lookup").apply(facts.LookedUp(JOB, "lookup", (found,)))

    def look_up_until(self, condition, **finding):
        for _ in range(200):
            if condition(self.look_up(**finding).job):
                return self
        raise AssertionError("The lookups changed nothing.")

    def in_review(self, **finding):
        return self.uncertain().look_up_until(lambda job: job.reviews, **finding)

    def copy_fails(self, trouble):
        copied = Copied((FileCopy("$[0]", None, trouble, "why"),), output="[null]")
        return self.accepted(DONE).claim("copy").apply(facts.FilesCopied(JOB, "copy", copied))

    @property
    def seconds(self):
        return (self.now - START).total_seconds()


WAITS = {
    "its turn": ("submit", lambda it: it),
    "a review, unsent": ("review", lambda it: it.apply(facts.Superseded(JOB, 2))),
    "the create's reply": ("create_reply", lambda it: it.claim("submit")),
    "a lookup": ("lookup", lambda it: it.uncertain()),
    "a review with no list": ("review", lambda it: it.in_review(has_list=False)),
    "a review of candidates": ("review", lambda it: it.in_review(candidates=(Candidate("a", "x", "alike"),) * 2)),
    "the provider": ("provider", lambda it: it.accepted()),
    "a finalizer": ("files", lambda it: it.accepted(DONE)),
    "the store": ("files", lambda it: it.copy_fails("unstored")),
    "a host that is not allowed": ("review", lambda it: it.copy_fails("blocked")),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("by", ["deadline", "cancel"])
def test_it_ends_with_no_other_worker_and_no_provider(wait, by):
    on, arrange = WAITS[wait]
    story = arrange(Story(deadline_seconds=300 if by == "deadline" else None))
    assert render_job(story.job, "").waiting.on == on
    limit = 300 if by == "deadline" else story.seconds
    if by == "cancel":
        story.apply(facts.CancelRequested(JOB))
    row = story.job.row if story.job.row.finished_at else story.claim("deadline").job.row

    assert limit <= story.seconds <= limit + (900 if by == "cancel" and row.latch else 15)
    assert (row.state, row.error and row.error.code) == (
        ("failed", "deadline_exceeded") if by == "deadline" else ("canceled", None)
    )
    assert all(review.resolution for review in story.job.reviews)


def test_a_provider_job_that_turns_up_after_the_end_is_canceled():
    story = Story(deadline_seconds=15).uncertain().claim("deadline").look_up().look_up(proofs=(RUNNING,))
    assert (story.job.row.state, story.job.create(1).resource_id) == ("failed", "p1")
    assert [task.kind for task in story.job.tasks] == ["cancel"]


def test_a_healthy_copy_outlasts_the_deadline_and_a_troubled_one_keeps_what_it_has():
    story = Story(deadline_seconds=1).accepted(DONE)
    story.now += timedelta(seconds=14)
    story.claim("copy")
    assert story.job.task("deadline").due_at == story.job.task("copy").due_at

    files = (FileCopy("$[0]", ASSET), FileCopy("$[1]", None, "failing", "503"))
    row = story.apply(facts.FilesCopied(JOB, "copy", Copied(files, output="[1,null]"))).claim("deadline").job.row
    assert (row.state, row.output, len(row.files_lost)) == ("completed", "[1,null]", 1)


@pytest.mark.parametrize(
    ("trouble", "seconds_min", "seconds_max"), [("failing", 15, 45), ("blocked", 15, 45), ("unstored", 900, 900)]
)
def test_a_cancel_soon_gives_up_a_file_whose_host_fails_but_waits_for_our_store(trouble, seconds_min, seconds_max):
    story = Story().copy_fails(trouble).apply(facts.CancelRequested(JOB))
    failed = facts.FilesCopied(JOB, "copy", Copied((FileCopy("$[0]", None, trouble, "why"),), output="[null]"))
    while not story.job.row.finished_at:
        story.claim(min(story.job.tasks, key=lambda task: task.due_at).kind).apply(failed)
    assert story.job.row.state == "canceled" and seconds_min <= story.seconds <= seconds_max


def test_a_cancel_discards_no_result_because_our_finalizers_stall():
    story = Story().copy_fails("missing").apply(facts.CancelRequested(JOB))
    while story.seconds < 300:
        story.claim("copy").apply(facts.Claimed(JOB, "deadline", "deadline"))
    story.apply(facts.FilesCopied(JOB, "copy", Copied((FileCopy("$[0]", ASSET),), output="[1]")))
    assert (story.job.row.state, len(story.job.assets)) == ("completed", 1)


def test_a_provider_that_took_the_cancel_is_given_time_to_report_its_end():
    story = Story().accepted().apply(facts.CancelRequested(JOB)).claim("cancel")
    story.apply(facts.CancelAnswered(JOB, "cancel", 1, None)).claim("deadline")
    assert (story.job.row.state, story.seconds) == ("canceled", 900)


def test_a_create_that_is_proven_absent_is_sent_again_but_not_for_ever():
    story = Story()
    while not story.job.row.finished_at:
        story.uncertain().look_up(is_absent=True)
    assert (story.job.row.attempt, story.job.row.error.code, story.job.reviews) == (10, "provider_failed", ())


@pytest.mark.parametrize(
    ("if_uncertain", "outcome"),
    [(None, ("creating", 1, 1)), ("fail", ("failed", 1, 0)), ("resend", ("creating", 2, 0))],
)
def test_what_records_cannot_settle_follows_if_uncertain(if_uncertain, outcome):
    story = Story(if_uncertain=if_uncertain).uncertain()
    job = story.look_up_until(lambda job: job.create(1).state != "sent").job
    assert (job.row.state, job.row.attempt, len(job.reviews)) == outcome and story.seconds == 120
    assert job.task("lookup") and not any(review.recommended for review in job.reviews)


@pytest.mark.parametrize("count", [1, 2])
def test_a_review_keeps_its_candidates_through_a_search_that_fails(count):
    candidates = (Candidate("a", "succeeded", "alike"), Candidate("b", "succeeded", "alike"))[:count]
    story = Story().in_review(candidates=candidates).look_up(error="503", is_outage=True)
    assert [(it.candidates, it.resolution) for it in story.job.reviews] == [(candidates, None)]
    assert story.look_up().job.reviews[-1].candidates == ()


def test_the_grace_time_stands_still_during_an_outage_and_a_review_closes_itself():
    story = Story().uncertain()
    story.look_up_until(lambda _: story.seconds > 600, is_outage=True, error="503")
    assert story.look_up().job.reviews == ()

    job = story.look_up_until(lambda job: job.reviews).look_up(is_absent=True).job
    assert (job.row.attempt, job.reviews[0].resolution.by, job.task("submit") is None) == (2, "jobrelay", False)


@pytest.mark.parametrize(
    ("read", "attempt"),
    [(DONE, 1), (RUNNING, 2), (Observation("p1", "succeeded", "completed", output_removed=True), 2)],
)
def test_a_retry_after_the_deadline_takes_a_result_that_came_since_and_otherwise_pays(read, attempt):
    overdue = Story(deadline_seconds=5).accepted().claim("deadline").job
    row = replace(new_job().job.row, key_kind="retry", retry_of="job_old")
    retry = adopt(row, result_to_refetch(overdue, POLICY), "api", POLICY).job
    retry = decide(retry, facts.Observed(JOB, read, "poll", 1), START, POLICY).job
    assert (retry.row.attempt, [task.kind for task in retry.tasks]) == (attempt, ["copy" if attempt == 1 else "submit"])


UNKNOWN = facts.Finding(1, false_leads=(Candidate("p1", "processing", "the provider does not know it"),))


@pytest.mark.parametrize("first", ["the reply", "the lookup"])
def test_a_doubt_about_the_jobs_own_provider_job_leaves_no_review_open(first):
    story = Story().claim("submit").apply(facts.Observed(JOB, RUNNING, "webhook", 1)).claim("lookup")
    news = [facts.CreateAccepted(JOB, "submit", 1, RUNNING), facts.LookedUp(JOB, "lookup", (UNKNOWN,))]
    for fact in news if first == "the reply" else reversed(news):
        story.apply(fact)
    assert story.job.row.provider_job_id == "p1"
    assert [bool(review.resolution) for review in story.job.reviews] == ([] if first == "the reply" else [True])


@pytest.mark.parametrize(("between", "attempt"), [("another claim", 2), ("a recovery", 1)])
def test_a_proof_of_absence_outlasts_its_lease_but_not_a_recovery(between, attempt):
    story = Story().uncertain().claim("lookup")
    proof = facts.Finding(1, is_absent=True, uncertain_since=story.job.create(1).uncertain_since)
    story.now = story.job.task("lookup").due_at
    story.apply(facts.Claimed(JOB, "lookup", "another") if attempt == 2 else facts.MayHaveBeenSent(JOB))
    for _ in range(2):
        story.apply(facts.LookedUp(JOB, "lookup", (proof,)))
        assert story.job.row.attempt == attempt
    assert {task.kind for task in story.job.tasks} - {"deadline"} == {"submit" if attempt == 2 else "lookup"}


@pytest.mark.parametrize(
    "report",
    [
        facts.CancelAnswered(JOB, "forgotten", 1, RUNNING, None),
        facts.CancelAnswered(JOB, "forgotten", 2, Observation("p2", "canceled", "canceled"), None),
        facts.LookedUp(JOB, "forgotten", (facts.Finding(2, is_absent=True),)),
    ],
)
def test_a_report_of_an_operation_that_a_failover_forgot_moves_nothing(report):
    story = Story().accepted()
    before = story.job
    assert (story.apply(report).job.row.state, story.job.operations) == (before.row.state, before.operations)


@pytest.mark.parametrize("is_recovery", [False, True])
def test_a_result_that_came_after_the_end_is_offered_by_a_replay_and_not_by_a_recovery(is_recovery):
    story = Story().accepted().apply(facts.CancelRequested(JOB)).claim("deadline")
    story.apply(facts.Replayed(JOB, DONE, "webhook", 1, is_recovery=is_recovery))
    assert [review.reason for review in story.job.reviews] == ([] if is_recovery else ["replay_differs"])


@pytest.mark.parametrize(("error", "ending"), [(None, "Reading goes on."), ("It said 409.", "goes on. It said 409.")])
def test_the_review_of_an_unconfirmed_write_quotes_an_error_only_if_there_is_one(error, ending):
    story = Story().accepted()
    story.now += timedelta(seconds=POLICY.timing.proof_grace_seconds)
    story.apply(facts.Observed(JOB, replace(RUNNING, unconfirmed=True, error=error), "poll"))
    assert [review.detail.endswith(ending) for review in story.job.reviews] == [True]
