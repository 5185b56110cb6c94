"""Replay skips the events that it predicts to change nothing. `decide` must agree, in every state of a job."""

from itertools import product

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule, run_state_machine_as_test

from jobrelay.ledger.events import output_changed
from jobrelay.ledger.recovery import Standing
from jobrelay.lifecycle.decide import decide
from jobrelay.lifecycle.facts import Claimed, CreateAccepted, Observed, Replayed
from jobrelay.operations.replay import _agrees
from jobrelay.schemas.observation import FORGOTTEN, Observation
from jobrelay.streams.intake import new_event
from tests.unit.test_decide import JOB, REPORTS, AnyOrder

STATES = (None, "queued", "running", "completed", "failed", "canceled")


def replayed_events(row):
    """Today's adapter may read any status as any state, and find another output than was logged."""
    readings = [*product({row.provider_status, "other"} - {FORGOTTEN}, STATES), (FORGOTTEN, "failed")]
    for (status, state), output, is_partial in product(readings, (None, '"x"'), (False, True)):
        event = new_event(row.provider, row.latch.source if row.latch.source == "poll" else "webhook")
        event.observation = Observation(row.provider_job_id, status, state, output='"x"')
        yield event, Observation(row.provider_job_id, status, state, output=output, partial=is_partial)


def test_decide_changes_nothing_where_replay_predicts_so():
    skipped_in = set()

    class Compared(AnyOrder):
        @rule(report=REPORTS, source=st.sampled_from(["webhook", "poll"]))
        def event(self, report, source):
            """Events name the current attempt, so that more runs reach a latched end."""
            attempt = self.job.row.attempt
            self.apply(Observed(JOB, Observation(f"p{attempt}", **report), source, attempt, True))

        @invariant()
        def the_prediction_holds_after_each_end(self):
            """Random runs seldom get as far as an end, so each step also tries every end from where it stands."""
            job, attempt = self.job, self.job.row.attempt
            for state, output in product(("completed", "failed", "canceled"), (None, '"x"')):
                end = Observation(f"p{attempt}", state, state, output=output)
                ended = job
                if job.task("submit"):
                    ended = decide(job, Claimed(JOB, "submit", "own"), self.now, self.policy).job
                for fact in (CreateAccepted(JOB, "own", attempt, end), Observed(JOB, end, "webhook", attempt, True)):
                    ended = decide(ended, fact, self.now, self.policy).job
                self.compare(ended)

        def compare(self, job):
            row = job.row
            if row.latch is None or row.erased_at:  # Replay never selects an erased job.
                return
            standing = Standing(JOB, row.tenant, row.provider_job_id, row.provider_status, row.latch.state, False)
            for event, seen in replayed_events(row):
                if _agrees((event, seen), standing):
                    fact = Replayed(
                        JOB, seen, event.source, row.attempt, True, output_changed=output_changed(event, seen)
                    )
                    changes = decide(job, fact, self.now, self.policy)
                    assert (changes.job, changes.timeline) == (job, []), fact
                    skipped_in.add((row.latch.state, row.finished_at is not None))

    run_state_machine_as_test(Compared, settings=settings(max_examples=25, stateful_step_count=12))
    assert {state for state, _ in skipped_in} == {"completed", "failed", "canceled"}
    assert {has_ended for _, has_ended in skipped_in} == {True, False}
