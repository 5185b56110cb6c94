"""How long `decide` waits for a file, and how a job ends when some are lost."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from jobrelay.lifecycle import facts
from jobrelay.lifecycle.decide import decide
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import Copied, FileCopy
from tests.unit.test_decide import ASSET, JOB, POLICY, START, new_job

KEPT = FileCopy("$[0]", ASSET)


def accepted(seen, policy=POLICY):
    job = decide(new_job(policy).job, facts.Claimed(JOB, "submit", "s"), START, policy).job
    return decide(job, facts.CreateAccepted(JOB, "s", 1, seen), START, policy).job


def copy_until_ended(files_at, seconds_max=100_000):
    """`files_at` gives a try's results from the seconds that have passed. Returns the job, and when it last tried."""
    job, seconds = accepted(Observation("p1", "succeeded", "completed", output='["a","b"]')), 0
    while not job.row.finished_at and seconds < seconds_max:
        now = job.task("copy").due_at
        seconds = (now - START).total_seconds()
        job = decide(job, facts.Claimed(JOB, "copy", "c"), now, POLICY).job
        job = decide(job, facts.FilesCopied(JOB, "c", Copied(files_at(seconds), output="[]")), now, POLICY).job
    return job, seconds


@pytest.mark.parametrize(
    ("trouble", "seconds_min", "code"),
    [
        ("gone", 0, "output_expired"),
        ("refused", 0, "output_rejected"),
        ("missing", 300, "output_expired"),
        ("failing", 3600, "output_expired"),
        ("blocked", 3600, "output_rejected"),
    ],
)
def test_a_file_is_given_up_in_its_time_and_costs_no_other(trouble, seconds_min, code):
    bad = FileCopy("$[1]", None, trouble, "why")
    job, seconds = copy_until_ended(lambda _: (KEPT, bad))
    assert seconds_min <= seconds <= seconds_min * 1.2
    assert (job.row.state, len(job.assets), job.row.output) == ("completed", 1, "[]")
    assert [(file.path, file.code) for file in job.row.files_lost] == [("$[1]", code)]

    alone, _ = copy_until_ended(lambda _: (bad,))
    assert (alone.row.state, alone.row.error.code, alone.row.output) == ("failed", code, "[]")
    assert copy_until_ended(lambda _: (replace(bad, is_incidental=True),))[0].row.state == "completed"


@pytest.mark.parametrize(
    "phases",
    [
        [("missing", 60)],
        [("missing", 280)],
        [("failing", 900), ("missing", 1100)],
        [("unstored", 50_000), ("missing", 50_200)],
    ],
)
def test_a_file_that_comes_back_in_time_is_kept(phases):
    def files_at(seconds):
        trouble = next((trouble for trouble, until in phases if seconds < until), None)
        return (FileCopy("$[0]", None, trouble, "why") if trouble else KEPT,)

    job, _ = copy_until_ended(files_at)
    assert (job.row.state, job.row.files_lost, len(job.assets)) == ("completed", None, 1)


@pytest.mark.parametrize("trouble", ["missing", "failing"])
def test_a_report_that_an_outage_held_back_does_not_give_a_file_up(trouble):
    job = accepted(Observation("p1", "succeeded", "completed", output='["a"]'))
    report = facts.FilesCopied(JOB, "c", Copied((FileCopy("$[0]", None, trouble, "why"),), output="[]"))
    for delay in (timedelta(), timedelta(hours=2)):
        now = job.task("copy").due_at
        job = decide(job, facts.Claimed(JOB, "copy", "c"), now, POLICY).job
        job = decide(job, report, now + delay, POLICY).job
    assert job.row.finished_at is None and job.task("copy")


def test_a_link_that_may_be_no_file_is_left_and_fails_no_job():
    job, seconds = copy_until_ended(lambda _: (FileCopy("$", None, "failing", "no such host", "https://a.test/b"),))
    assert (job.row.state, job.row.links_left, job.row.files_lost) == ("completed", ("https://a.test/b",), None)
    assert seconds < 400


@pytest.mark.parametrize(("keeps_seconds", "seconds_max"), [(None, 900), (360, 300)])
def test_failing_reads_come_to_notice_before_the_result_expires(keeps_seconds, seconds_max):
    policy, running = replace(POLICY, keeps_seconds=keeps_seconds), Observation("p1", "processing", "running")
    job = accepted(running, policy)

    def poll(*result):
        now = job.task("poll").due_at
        leased = decide(job, facts.Claimed(JOB, "poll", "p"), now, policy).job
        return decide(leased, facts.Polled(JOB, "p", *result), now, policy).job

    while not job.reviews:
        assert job.task("poll").due_at < START + timedelta(seconds=seconds_max)
        job = poll(None, "it cannot be read")
    assert (job.reviews[0].reason, job.reviews[0].resolution) == ("provider_unreachable", None)
    assert poll(running).reviews[0].resolution is not None
