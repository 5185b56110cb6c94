"""A create that lands after its attempt was given up, and a result that comes after its job's end."""

from datetime import timedelta

import pytest

from jobrelay.lifecycle import facts
from jobrelay.schemas.records import Candidate
from tests.unit.test_decide import JOB, POLICY
from tests.unit.test_endings import DONE, RUNNING, Story

WEBHOOK = facts.Observed(JOB, RUNNING, "webhook", 1, True)


def proved_absent_and_then_heard_of():
    return Story().uncertain().look_up(is_absent=True).apply(WEBHOOK)


def test_it_is_taken_if_the_next_attempt_is_unsent():
    story = proved_absent_and_then_heard_of().claim("submit")
    assert story.job.create(2).sent_at is None
    job = story.look_up(1, proofs=(RUNNING,)).job
    assert (job.row.attempt, job.row.provider_job_id, job.row.state) == (1, "p1", "running")
    assert (job.create(2).state, [task.kind for task in job.tasks]) == ("failed", ["poll"])


def test_a_webhook_that_is_never_proved_holds_the_next_attempt_for_one_grace_time():
    story = proved_absent_and_then_heard_of()
    heard_at = story.seconds
    while story.job.task("submit"):
        story.claim("submit")
    assert story.job.create(2).state == "sent"
    assert story.seconds - heard_at == pytest.approx(POLICY.timing.proof_grace_seconds, abs=2)


def test_a_false_webhook_does_not_hold_the_next_attempt():
    story = proved_absent_and_then_heard_of().look_up(1, false_leads=(Candidate("p1", "processing", "another's"),))
    assert story.claim("submit").job.create(2).state == "sent"


def test_a_404_for_a_lead_counts_from_the_first_read_and_not_from_the_webhook():
    story = Story().uncertain().apply(WEBHOOK)
    first_read_at = story.now = story.now + timedelta(hours=1)
    (lead,) = story.look_up(missing_leads=("p1",)).look_up(missing_leads=("p1",)).job.create(1).leads
    assert lead.missing_since == first_read_at < story.now


def test_a_result_after_the_end_is_swept_since_a_failover_may_have_forgotten_its_copy():
    story = Story().accepted().apply(facts.CancelRequested(JOB)).claim("deadline")
    assert story.job.row.state == "canceled" and not story.job.task("sweep")
    assert story.apply(facts.Observed(JOB, DONE, "webhook", 1, True)).job.task("sweep")
