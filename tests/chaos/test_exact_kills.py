import signal

import pytest

from tests.support.nodes import tampered
from tests.support.relay import without
from tests.support.waiting import eventually


def around(*points, moments=("before", "after")):
    return [f"kill {moment} {point}" for point in points for moment in moments]


THROUGH = ("before", "during", "after")
POINTS = {
    # `lock_jobs` begins the commit of a reply, of a batch of events, or of copied files.
    "submitter": around("commit lock_due_by_lane", "send", "commit lock_jobs"),
    "processor": around("commit lock_jobs"),
    "finalizer": around("commit lock_due_copies", "commit lock_jobs") + around("upload", moments=THROUGH),
    "publisher": around("commit retire_and_seal") + around("publish", moments=THROUGH),
}


@pytest.mark.timeout(400)
@pytest.mark.parametrize("role", POINTS)
async def test_a_kill_before_and_after_each_commit_send_and_upload(idle_relay, role):
    relay = idle_relay
    relay.configure({"timing.poll_first_with_webhooks_seconds": 600, "timing.call_timeout_seconds": 3})
    await relay.start(without(role))
    relay.configure({"timing.lease_seconds": 2})
    jobs = []
    for point in POINTS[role]:
        victim = await relay.spawn([role], command=tampered(point))
        while victim.running:
            jobs.append(await relay.submit())
            await victim.exit_within(1)
        assert victim.child.returncode == -signal.SIGKILL, (point, victim.log.read_text())

    await relay.start([role])
    async with relay.later_jobs() as later:
        await relay.all_ended(jobs)
    assert {job.state for job in await relay.assert_promises(jobs + later)} == {"completed"}
    await eventually(relay.nothing_unfinished)
    await relay.command("audit", "--deep")
