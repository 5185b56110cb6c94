import asyncio
import errno
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from jobrelay.client import ApiError, calls
from jobrelay.sim.file_cloud import FileCloudSim
from jobrelay.storage.directory import DirectoryStore
from tests.support.nodes import clean_environment
from tests.support.values import image

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
async def cloud(idle_relay):
    sim = await idle_relay.add_account("cloud", FileCloudSim(), asset_hosts=None, api_key=None, webhook_secret=None)
    sim.webhook_url = f"{idle_relay.url}/webhooks/cloud"
    idle_relay.variables["JOBRELAY_CONFIG"] = str(EXAMPLES / "file_cloud.toml")
    idle_relay.configure({"timing.poll_first_with_webhooks_seconds": 0.2})
    await idle_relay.start()
    return sim


def submit(relay, action, key=None, after=None, source=None, **job_input):
    return relay.client.submit("cloud", action, job_input, key=key, after=after, source=source, action=action)


async def done(relay, action, **job_input):
    job = await relay.ended(await submit(relay, action, f"{action} {job_input}"[:200], **job_input))
    assert job.state == "completed", job.error
    return job


async def run_example(relay, version):
    path = relay.folder / "contract.png"
    path.write_bytes(image("PNG", 64 + version))
    access = {"JOBRELAY_URL": relay.url, "JOBRELAY_API_KEY": relay.api_key}
    command = [sys.executable, EXAMPLES / "file_cloud_chain.py", path, str(version)]
    ran = await asyncio.to_thread(subprocess.run, command, env=clean_environment() | access, capture_output=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.decode().strip()


async def test_with_every_reply_dropped_each_write_happens_once(idle_relay, cloud):
    relay, drive = idle_relay, cloud.drive
    cloud.faults.lost_create_reply = 1
    link, folder = await asyncio.gather(run_example(relay, 1), done(relay, "folder", name="Signed", parent_id="root"))
    assert await run_example(relay, 1) == link

    [share] = drive.shares.values()
    upload, transform = [await relay.client.send(calls.current("contract.png", it)) for it in ("upload", "transform")]
    assert (share.url, share.item_id, share.version) == (link, upload.output["id"], 2)
    assert drive.items[share.item_id].versions[0].sha256() == upload.output["sha256"]
    assert [asset.sha256 for asset in transform.output_assets] == [drive.items[share.item_id].versions[1].sha256()]
    assert share.created_at > transform.finished_at

    rules = [{"principal": "legal", "role": "viewer"}]
    await done(relay, "update", item_id=share.item_id, access=rules)
    moved = await done(relay, "move", item_id=share.item_id, parent_id=folder.output["id"])
    assert (moved.output["id"], moved.output["access"]) == (share.item_id, rules)
    assert drive.items[share.item_id].parent_id == folder.output["id"]
    assert (await done(relay, "trash", item_id=share.item_id)).output["trashed"]

    writes = ("created", "uploaded", "transformed", "shared", "updated", "moved", "trashed")
    assert Counter(change.action for change in drive.history) == dict.fromkeys(writes, 1)
    assert cloud.injected["lost_create_reply"] == len(writes)
    assert len(await relay.completions(len(writes))) == len(writes)
    assert await relay.reviews() == [] and await relay.sql("SELECT FROM dead_letters") == []
    assert {status for _, _, status in cloud.deliveries} <= {200, 202}
    assert (await relay.post_webhook({"data": {}}, "/webhooks/cloud", headers={})).status_code == 401


async def test_a_store_that_fails_while_a_create_sends_its_file_leaves_no_doubt(idle_relay, cloud, monkeypatch):
    relay, read, failures = idle_relay, DirectoryStore._read, [OSError(errno.EIO, "The disk fails")] * 2

    def failing_read(*arguments):
        if failures:
            raise failures.pop()
        return read(*arguments)

    (relay.folder / "a.png").write_bytes(image("PNG"))
    file = {"$asset": (await relay.client.upload(relay.folder / "a.png")).asset_id}
    monkeypatch.setattr(DirectoryStore, "_read", failing_read)
    job = await done(relay, "upload", file=file, name="a.png", parent_id="root")
    details = [event.detail for event in (await relay.timeline(job)).events]
    assert sum("nothing was created" in it for it in details) == 2 and not any("unknown" in it for it in details)
    assert (job.attempt, [change.action for change in cloud.drive.history]) == (1, ["uploaded"])


async def test_a_step_waits_for_the_earlier_job_and_stops_if_that_fails_or_is_superseded(idle_relay, cloud):
    relay = idle_relay
    result = {name: {"$after": f"$.output.result.{name}"} for name in ("item_id", "version")}

    def transform(name, version, **script):
        source = {"id": name, "version": version}
        return submit(relay, "transform", source=source, **cloud.job_input(script))

    async def superseded():
        first = await relay.when(await transform("doc", 1, hold=True), lambda now: now.provider_job_id)
        share = await submit(relay, "share", "share of 1", first.job_id, **result)
        later = await submit(relay, "trash", "two steps on", share.job_id, item_id={"$after": "$.output.item_id"})
        assert (await relay.client.get(share.job_id)).waiting.on == "earlier_job"
        await relay.ended(await transform("doc", 2))
        await cloud.finish(first.provider_job_id)
        review = await relay.review("superseded_unsent")
        assert review.job_id == share.job_id and cloud.drive.shares == {}
        await relay.resolve(review, "resend")
        assert (await relay.ended(share)).superseded and len(cloud.drive.shares) == 1
        await relay.when(later, lambda now: now.waiting.on == "review")
        assert not cloud.drive.items["sample"].trashed

    async def stopped(name, script, job_input):
        first = await transform(name, 1, **script)
        job = await relay.ended(await submit(relay, "share", name, first.job_id, **job_input))
        assert job.error.code == "earlier_job_failed"
        return job.error.message

    _, failed, missing = await asyncio.gather(
        superseded(),
        stopped("failing", {"status": "failed"}, result),
        stopped("lacking", {}, {"item_id": {"$after": "$.output.nothing"}}),
    )
    assert "is failed" in failed and "nothing at $.output.nothing" in missing

    cloud.faults.fail_next = {"create": [422]}
    refused = await transform("refused once", 1)
    step = await relay.ended(await submit(relay, "share", "after a refusal", refused.job_id, **result))
    again = await relay.client.send(calls.steer(refused.job_id, "retry"))
    step = await relay.ended(await relay.client.send(calls.steer(step.job_id, "retry")))
    assert (step.state, step.after) == ("completed", again.job_id)

    earlier = await transform("mine", 1)
    stranger = relay.client_with(await relay.new_key("other"))
    with pytest.raises(ApiError, match="no such job"):
        await stranger.submit("cloud", "share", result, key="k", after=earlier.job_id)
    with pytest.raises(ApiError, match="`after` names no job"):
        await submit(relay, "share", "no after", **result)


async def test_requests_and_replies_are_held_to_the_openapi_document(idle_relay, cloud):
    relay = idle_relay
    with pytest.raises(ApiError, match=r"OpenAPI document: \$.version: 'two' is not of type 'integer'"):
        await submit(relay, "share", "bad type", item_id="sample", version="two")
    with pytest.raises(ApiError, match=r"`input\.item_id` is missing"):
        await submit(relay, "share", "no item", version=1)
    with pytest.raises(ApiError, match="Use one of: folder, upload"):
        await submit(relay, "burn", "no action")
    no_file = await relay.ended(await submit(relay, "upload", "no file", name="a.png"))
    assert "'file' is a required property" in no_file.error.message
    escaping = await relay.ended(await submit(relay, "trash", "escaping", item_id="sample/shares?x="))
    assert escaping.error.code == "provider_rejected" and cloud.drive.history == []

    cloud.faults.broken_replies = True
    folder = await submit(relay, "folder", "off contract", name="Once", parent_id="root")
    await relay.when(folder, lambda now: "reply does not fit" in (now.waiting.last_error or ""))
    cloud.faults.broken_replies = False
    assert (await relay.ended(folder)).state == "completed" and len(cloud.drive.history) == 1

    # A write that was answered, and that the history does not show.
    cloud.faults.list_delay_seconds = 3600
    renamed = await submit(relay, "update", "unseen", item_id="sample", name="new.png")
    assert (await relay.review("unconfirmed_write")).job_id == renamed.job_id
    cloud.faults.list_delay_seconds = 0
    assert (await relay.ended(renamed)).output["name"] == "new.png" and await relay.reviews() == []
