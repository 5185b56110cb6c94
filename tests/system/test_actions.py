"""The action log: who did what, through the API, the commands and the console."""

import json
import socket

import pytest

from jobrelay.client import ApiError, calls
from jobrelay.ledger.keys import create_key
from jobrelay.operations.setup import open_database
from jobrelay.schemas.actions import digest
from tests.support.console import Person
from tests.support.relay import without
from tests.support.waiting import eventually

PRIVATE = "ann@private.example"


async def operator(relay, name):
    async with open_database(relay.settings) as database:
        return await create_key(database, "staff", "operator", name)


async def logged(client, **filters):
    """Oldest first."""
    return [it async for it in client.each(calls.actions(limit=3, **filters))][::-1]


async def review_of(tenant, key):
    await tenant.submit({"hold": True}, key=key)
    with pytest.raises(ApiError, match="another request"):
        await tenant.submit(key=key)
    [review] = await tenant.reviews()
    return review


async def test_each_action_is_logged_once_and_erasure_leaves_the_log_with_no_content(tenant):
    key_id, key = await operator(tenant, "Dana")
    dana, http, name = tenant.client_with(key), tenant.http_with(key), tenant.tenant
    failed = await tenant.run({"status": "failed"}, user=PRIVATE)
    running = await tenant.held(user=PRIVATE, group=PRIVATE)
    review = await review_of(tenant, PRIVATE)
    uploads = [await tenant.http.post("/v1/files", content=it, params={"user": PRIVATE}) for it in (b"a", b"b")]
    upload_id = uploads[0].json()["asset_id"]

    requests = [
        ("POST", f"/v1/reviews/{review.review_id}/resolve", {"action": "dismiss", "reason": f"{PRIVATE} asked"}),
        ("POST", f"/v1/jobs/{failed.job_id}/retry", None),
        ("POST", f"/v1/groups/{PRIVATE}/cancel?tenant={name}", {}),
        ("PUT", f"/v1/users/{PRIVATE}/budget?tenant={name}", {"amount": "5"}),
        ("DELETE", f"/v1/users/{PRIVATE}/budget?tenant={name}", None),
        ("POST", f"/v1/callback-secret/rotate?tenant={name}", {"from_generation": 1}),
    ]
    for method, path, body in requests:
        for _ in range(2):
            assert (await http.request(method, path, json=body)).is_success
    await dana.send(calls.revoke_links(upload_id))
    await dana.send(calls.erase_upload(upload_id))
    with pytest.raises(ApiError, match="already resolved"):
        await dana.send(calls.resolve(review.review_id, "fail", "too late"))
    listing = (await tenant.command("review", "list", "--resolved")).stdout
    assert all(it in listing for it in ("dismiss", f"Dana ({key_id})", f"{PRIVATE} asked", "RESOLVED"))
    await dana.send(calls.erase(name, user=PRIVATE))
    for _ in range(2):
        await dana.send(calls.erase(name))

    found = await logged(dana, key_id=key_id)
    assert [(it.action, it.subject, it.count) for it in found] == [
        ("review.resolve", review.review_id, 1),
        ("job.retry", failed.job_id, 1),
        ("group.close", digest(PRIVATE), 1),
        ("job.cancel", running.job_id, 1),
        ("budget.set", digest(PRIVATE), 1),
        ("budget.remove", digest(PRIVATE), 1),
        ("callback_secret.rotate", None, 1),
        ("link.revoke", upload_id, 1),
        ("upload.erase", upload_id, 1),
        ("job.erase", digest(PRIVATE), 3),
        ("upload.erase", digest(PRIVATE), 1),
        ("job.erase", None, 1),
    ]
    assert {(it.actor, it.via, it.tenant) for it in found} == {("Dana", "api", name)}
    assert (found[0].details["decision"], found[4].details) == ("dismiss", {"amount": "5", "period": "month"})
    assert "private" not in str(await tenant.sql("SELECT * FROM actions"))
    assert await logged(dana, subject=review.job_id) == found[:1]
    about_ann = [it for it in found if it.subject == digest(PRIVATE)]
    assert await logged(dana, tenant=name, subject=PRIVATE) == about_ann
    assert await logged(dana, key_id=key_id, action="job.erase", since=found[10].at.isoformat()) == found[11:]
    assert await logged(dana, key_id=key_id, until=found[1].at.isoformat()) == found[:1]


async def test_an_applications_routine_is_left_out_and_a_persons_is_not(tenant):
    reader = tenant.client_with((await operator(tenant, "reader"))[1])
    routine, by_hand = await tenant.held(), await tenant.held()
    await tenant.client.cancel(routine.job_id)
    await tenant.client.erase_job(routine.job_id)
    await (await Person.log_in(tenant, tenant.api_key)).post(f"/jobs/{by_hand.job_id}/erase")
    await tenant.client.set_budget("ann", "5")
    assert [(it.action, it.via) for it in await logged(reader, tenant=tenant.tenant)] == [
        ("key.create", "command"),
        ("job.erase", "console"),
        ("budget.set", "api"),
    ]


async def test_commands_are_logged_and_no_change_commits_without_its_entry(idle_relay):
    relay = idle_relay
    await relay.start(without("submitter"))
    key_id, relay.api_key = await operator(relay, "Dana")
    job, review = await relay.submit(), await review_of(relay, "taken")

    await relay.sql("ALTER TABLE actions ADD CONSTRAINT takes_nothing CHECK (false) NOT VALID")
    for call in (
        calls.steer_provider("replicate", "pause"),
        calls.steer(job.job_id, "cancel"),
        calls.erase_job(job.job_id),
        calls.resolve(review.review_id, "dismiss", "seen"),
    ):
        with pytest.raises(ApiError, match="takes_nothing"):
            await relay.client.send(call)
    assert (await relay.client.send(calls.providers())).items[0].status == "active"
    assert (await relay.client.get(job.job_id)).state == "creating" and await relay.reviews() == [review]
    await relay.sql("ALTER TABLE actions DROP CONSTRAINT takes_nothing")

    await relay.post_webhook({"no": "prediction"})
    await eventually(lambda: relay.sql("SELECT id FROM dead_letters"))
    assert f"paused by Dana ({key_id})" in (await relay.command("providers", "pause", "replicate")).stdout
    await relay.command("dead-letters", "discard", "--all")
    await relay.command("replay")
    await relay.command("replay", "--apply", "--job", job.job_id)
    shown = (await relay.command("actions", "--since", "1h", "--action", "provider.pause")).stdout
    assert shown.splitlines()[1].split()[2:] == ["Dana", "api", "provider.pause", "replicate", "1"]
    assert json.loads((await relay.command("actions", "--json", "--limit", "1")).stdout)["action"] == "replay.apply"
    await relay.command("keys", "revoke", key_id)

    found = (await logged(relay.client))[1:]
    assert [(it.action, it.subject, it.count) for it in found] == [
        ("key.create", key_id, 1),
        ("provider.pause", "replicate", 1),
        ("dead_letter.discard", None, 1),
        ("replay.apply", job.job_id, None),
        ("key.revoke", key_id, 1),
    ]
    assert all(it.actor.endswith(f"@{socket.gethostname()}") and not it.key_id for it in found[2:])


async def test_adoptions_callbacks_replays_and_a_recovery_are_logged(idle_relay):
    relay, send = idle_relay, idle_relay.client.send
    relay.configure({"callbacks.private_hosts": "127.0.0.1"})
    await relay.start(without("notifier"))
    job = await relay.run(callback_url=relay.url)
    await send(calls.steer(job.job_id, "resend-callback"))
    for dry_run in (True, False):
        await send(calls.resend_callbacks(job.created_at, dry_run=dry_run))
    adopted = await send(
        calls.create({"provider": "replicate", "provider_job_id": await relay.foreign_prediction()}, None)
    )
    for name in ("wanted", "junk"):
        await relay.post_webhook({"id": name, "status": "canceled"})
    await eventually(lambda: relay.sql("SELECT 1 FROM unmatched_events HAVING count(*) = 2"))
    ids = {it.provider_job_id: it.id for it in (await send(calls.unmatched_events())).items}
    await send(calls.retry_unmatched_events([ids["wanted"]], "alice"))
    await send(calls.discard_unmatched_events([ids["junk"]]))

    await relay.command("replay", "--export", relay.folder / "events.jsonl", "--tenant", "alice")
    await relay.command("replay", "--to-topic", f"{relay.name}.newcomer")
    await relay.command("replay", "--republish", "--since", "1h")
    await relay.stop_all()
    relay.configure({"providers.replicate.adopt_into": "bob"})
    await relay.command("adopt", "--since", "1h")
    await relay.command("recover", "--force")
    assert await relay.sql("SELECT action, tenant, subject, count FROM actions ORDER BY id OFFSET 1") == [
        ("callback.resend", "default", job.job_id, 1),
        ("callback.resend", None, None, 1),
        ("job.adopt", "default", adopted.job_id, 1),
        ("unmatched.retry", "alice", "replicate", 1),
        ("unmatched.discard", None, None, 1),
        ("replay.export", "alice", None, None),
        ("replay.to_topic", None, None, None),
        ("replay.republish", None, None, None),
        ("provider.adopt", "bob", "replicate", None),
        ("ledger.recover", None, None, None),
    ]
