"""Each test runs four times: on the blocking and the async client, against a real installation and the fake."""

import io
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from jobrelay.client import ApiError, GroupTimeout, Job, JobrelayError, WaitTimeout, calls
from tests.support.pages import ROOT

PHOTO = (ROOT / "docs/images/console.png").read_bytes()
NO_JOB, NO_ASSET = "job_" + "0" * 26, "ast_" + "0" * 26


@contextmanager
def refused(status, code):
    with pytest.raises(ApiError) as raised:
        yield raised
    assert (raised.value.status, raised.value.code) == (status, code)


def ids(jobs):
    return [job.job_id for job in jobs]


def batch_job(world, name="painter", **options):
    return dict(zip(("provider", "model", "input"), world.request(name), strict=True)) | options


def test_a_run_returns_the_ended_job_and_a_key_pays_once(world, client, tmp_path):
    options = {"key": "order-1", "user": "ann", "group": "album", "priority": 5, "metadata": {"page": 4}}
    job = client.run(*world.request(), **options)
    assert (job.state, job.error, job.waiting, job.request_key) == ("completed", None, None, "order-1")
    assert (job.user, job.group, job.priority, job.metadata) == ("ann", "album", 5, {"page": 4})
    assert (job.cost.amount, job.cost.currency, job.cost.basis) == ("0.25", "USD", "price_list")
    (image,) = job.output_assets
    assert (job.output, image.content_type) == ([image.url], "image/png") and image.name.endswith(".png")
    assert client.download(image, tmp_path / "fox.png").read_bytes().startswith(b"\x89PNG")

    assert client.run(*world.request(), **options) == client.get(job.job_id) == job
    with refused(409, "key_conflict"):
        client.run(*world.request(prompt="a wolf"), **options)
    assert world.inputs_sent() == [world.request()[2]]

    routed = client.submit_to_route("portraits", {"prompt": "a king"}, key="order-2")
    assert (routed.state, routed.finished_at, routed.output_assets) == ("creating", None, [])
    ended = client.run_on_route("portraits", {"prompt": "a king"}, key="order-2")
    assert (ended.job_id, ended.route, ended.state) == (routed.job_id, "portraits", "completed")


def test_a_bad_request_is_refused_unpaid(world, client):
    for status, code, fields, options in [
        (400, "key_missing", {}, {"key": None}),
        (400, "invalid_request", {}, {"usr": "ann"}),
        (400, "invalid_request", {}, {"priority": "high"}),
        (400, "invalid_request", {}, {"after": []}),
        (400, "invalid_request", {"image": {"$after": "$.output[0]"}}, {}),
        (400, "asset_not_found", {"image": {"$asset": NO_ASSET}}, {}),
        (400, "earlier_job_not_found", {}, {"after": NO_JOB}),
        (409, "group_open", {}, {"after": {"group": "album"}}),
    ]:
        with refused(status, code):
            client.submit(*world.request(**fields), **{"key": "k"} | options)
    for method in (client.get, client.wait, client.cancel, client.retry, client.erase_job):
        with refused(404, "job_not_found"):
            method(NO_JOB)
    with refused(404, "job_not_found"):
        list(client.live(NO_JOB))
    assert (list(client.jobs()), world.inputs_sent()) == ([], [])


def test_a_failed_job_is_returned_and_can_be_retried_once(world, client):
    failed = client.run(*world.request("broken"), key="a", user="ann")
    assert (failed.state, failed.error.code, failed.cost.amount) == ("failed", "provider_failed", "0")
    again = client.retry(failed.job_id)
    assert (again.retry_of, again.user) == (failed.job_id, "ann")
    assert client.retry(failed.job_id).job_id == again.job_id
    assert client.wait(again.job_id).state == "failed" and len(world.inputs_sent()) == 2
    with refused(409, "not_retryable"):
        client.retry(client.run(*world.request(), key="b").job_id)


def test_a_timeout_leaves_the_job_running_until_it_is_finished_canceled_or_overdue(world, client):
    with pytest.raises(WaitTimeout) as late:
        client.run(*world.request("slow"), key="a", timeout=0)
    job = late.value.job
    assert job.finished_at is None and job.waiting and job.job_id in str(late.value)
    world.finish(job)
    assert client.wait(job.job_id).state == "completed"

    unwanted = client.submit(*world.request("slow"), key="b")
    assert client.cancel(unwanted.job_id).cancel_requested
    assert client.wait(unwanted.job_id).state == "canceled"
    assert client.cancel(job.job_id).state == "completed"
    assert client.run(*world.request("slow"), key="c", deadline_seconds=0.05).error.code == "deadline_exceeded"


def test_a_path_bytes_and_a_file_object_upload_alike(world, client, tmp_path):
    (path := tmp_path / "me.png").write_bytes(PHOTO)
    with path.open("rb") as file:
        assets = [client.upload(path), client.upload(file), client.upload(PHOTO, name="me.png")]
        assert not file.closed
    assert {(it.name, it.content_type, it.size) for it in assets} == {("me.png", "image/png", len(PHOTO))}
    assert len({it.asset_id for it in assets}) == 3

    photo = client.upload(io.BytesIO(PHOTO), "photo-1")
    assert client.upload(PHOTO, "photo-1") == photo
    with refused(409, "key_conflict"):
        client.upload(b"other bytes", "photo-1")
    with refused(409, "key_conflict"):
        client.upload(PHOTO, "photo-1", user="bob")
    client.run(*world.request(image={"$asset": photo.asset_id}), key="a")
    assert world.open_link(world.inputs_sent()[0]["image"]) == PHOTO
    assert client.download(client.upload(b""), tmp_path / "empty").read_bytes() == b""


def test_links_need_no_key_until_they_are_revoked(world, client):
    job = client.run(*world.request(), key="a", links=True)
    (image,) = job.output_assets
    assert job.output == [image.url] and image.url != client.get(job.job_id).output[0]
    (listed,) = client.jobs(links=True)
    link = client.link(image, expires_in_seconds=600)
    assert link.expires_at < datetime.now(UTC) + timedelta(seconds=602)
    urls = [image.url, listed.output[0], list(client.live(job.job_id, links=True))[-1].job.output[0], link.url]
    assert [len(world.open_link(url)) for url in urls] == [image.size] * 4
    client.revoke_links(image.asset_id)
    assert [world.open_link(url) for url in urls] == ["link_invalid"] * 4


def test_erasure_takes_a_job_with_its_retries_an_upload_a_source_or_a_user(world, client, tmp_path):
    failed = client.run(*world.request("broken"), key="a", metadata={"email": "ann@example.com"})
    again = client.retry(failed.job_id)
    assert client.erase_job(failed.job_id).jobs_erased == 2
    assert client.get(again.job_id).erased_at and client.get(failed.job_id).metadata == {}
    with refused(410, "job_erased"):
        client.submit(*world.request("broken"), key="a")

    anns, bobs = (client.run(*world.request(), key=user, user=user) for user in ("ann", "bob"))
    photos = [client.upload(PHOTO, user=user) for user in ("ann", "bob")]
    versions = [client.run(*world.request(), source={"id": "page", "version": number}) for number in (1, 2)]
    assert [client.get(it.job_id).superseded for it in versions] == [True, False]
    for nobody in (None, ""):
        for erase in (client.erase_user, client.erase_source):
            with pytest.raises(JobrelayError):
                erase(nobody)

    with refused(400, "invalid_request"):
        client.send(calls.erase())

    receipts = client.erase_user("ann"), client.erase_source("page"), client.erase_upload(photos[1])
    assert [(it.jobs_erased, it.files_erased) for it in receipts] == [(1, 2), (2, 2), (0, 1)]
    assert ids(job for job in client.jobs() if not job.erased_at) == [bobs.job_id]
    for gone in (*anns.output_assets, *photos):
        with refused(404, "asset_not_found"):
            client.download(gone, tmp_path / "gone")
    with refused(409, "asset_of_job"):
        client.erase_upload(bobs.output_assets[0])
    assert list(tmp_path.iterdir()) == []


def test_a_list_is_filtered_and_paged_and_a_mistaken_filter_shows_nothing(world, client):
    first, second, failed = (
        client.run(*world.request(model), key=key, user=user)
        for key, model, user in [("a", "painter", "ann"), ("b", "painter", "bob"), ("c", "broken", "ann")]
    )
    assert ids(client.jobs(limit=2)) == ids([failed, second, first])
    assert ids(client.jobs(user="ann", limit=1)) == ids([failed, first])
    assert ids(client.jobs(state="failed")) == ids(client.jobs(model="acme/broken")) == ids([failed])
    assert ids(client.jobs(state=["completed", "canceled"], since=first.finished_at)) == ids([second])
    with refused(400, "unknown_parameter"):
        list(client.jobs(usr="ann"))
    with pytest.raises(JobrelayError, match="`user` is None"):
        list(client.jobs(user=None))


def test_a_job_comes_after_a_job_several_jobs_or_a_group(world, client):
    def sent_after(after, path, key):
        job = client.run(*world.request(image={"$after": path}), key=key, after=after)
        assert (job.state, job.user) == ("completed", "ann")
        return world.inputs_sent()[-1]["image"]

    slow, quick = (client.submit(*world.request(it), key=it, user="ann", group="g") for it in ("slow", "painter"))
    waiting = client.submit(*world.request(), key="waiting", after=slow.job_id)
    assert client.get(waiting.job_id).waiting.on == "earlier_job"
    world.finish(slow)
    assert client.wait(waiting.job_id).state == "completed"

    failed = client.run(*world.request("broken"), key="broken", user="ann", group="g")
    client.close_group("g")
    assert world.open_link(sent_after(quick.job_id, "$.output[0]", "a")).startswith(b"\x89PNG")
    assert sent_after(ids([slow, quick]), "$[*].job_id", "b") == ids([slow, quick])
    assert sent_after({"group": "g", "allow_failures": True}, "$[*].job_id", "c") == ids([quick, slow])
    for key, after in [("d", failed.job_id), ("e", ids([quick, failed])), ("f", {"group": "g"})]:
        assert client.run(*world.request(), key=key, after=after).error.code == "earlier_job_failed"


def test_a_batch_is_answered_job_by_job_and_its_group_ends_once_it_is_closed(world, client):
    name = "albums/2027 ü?"
    jobs = [batch_job(world, model, key=model, group=name) for model in ("painter", "broken", "slow")]
    *made, keyless = client.submit_batch([*jobs, batch_job(world)])
    assert ([job.request_key for job in made], keyless.code) == (["painter", "broken", "slow"], "key_missing")
    assert ids(client.submit_batch(iter(jobs))) == ids(made)
    with pytest.raises(GroupTimeout, match="is not closed"):
        client.wait_for_group(name, timeout=0)

    assert client.close_group(name).closed_at and client.get_group(name).ended_at is None
    with refused(409, "group_closed"):
        client.submit(*world.request(), key="late", group=name)
    world.finish(made[2])
    group = client.wait_for_group(name)
    assert (group.group, group.jobs, group.cost.amount) == (name, 3, "0.5")
    assert {state: count for state, count in group.states.items() if count} == {"completed": 2, "failed": 1}

    client.submit(*world.request("slow"), key="unwanted", group="other")
    client.cancel_group("other")
    assert client.wait_for_group("other").states["canceled"] == 1
    with refused(404, "group_not_found"):
        client.close_group("mistyped")


def test_a_budget_refuses_what_does_not_fit_and_usage_adds_up(world, client):
    assert client.set_budget("ann", Decimal("0.60")).left == "0.6"
    assert client.run(*world.request("broken"), key="free", user="ann").budget_left == "0.35"
    results = client.submit_batch(batch_job(world, key=key, user="ann") for key in "abc")
    made = [client.wait(it.job_id) for it in results if isinstance(it, Job)]
    assert len(made) == 2 and [it.code for it in results if isinstance(it, ApiError)] == ["budget_exceeded"]
    budget = client.get_budget("ann")
    assert (budget.amount, budget.used, budget.left, budget.period) == ("0.6", "0.5", "0.1", "month")
    with refused(402, "budget_exceeded") as raised:
        client.submit(*world.request(), key="d", user="ann")
    assert raised.value.extra["scope"] == "user" and "resets_at" in raised.value.extra
    with refused(402, "price_missing"):
        client.submit(*world.request("writer"), key="e", user="ann")
    assert client.submit(*world.request(), key=made[0].request_key, user="ann").job_id == made[0].job_id

    assert [client.delete_budget("ann") for _ in range(2)] == [True, False]
    with refused(404, "budget_not_found"):
        client.get_budget("ann")
    with refused(400, "invalid_request"):
        client.set_budget("ann", "-1")
    client.run(*world.request(), key="f", user="bob")
    client.erase_user("ann")
    since = made[0].created_at.date() - timedelta(days=1)
    rows = [(it.user, it.jobs, it.failed, it.cost) for it in client.usage("user", since).items]
    assert rows == [("ann", 3, 1, "0.5"), ("bob", 1, 0, "0.25")]
    rows = [(it.model, it.cost) for it in client.usage(["account", "model"], since, user="ann").items]
    assert rows == [("acme/broken", "0"), ("acme/painter", "0.5")]
    assert client.usage(until=since).items == []


def test_live_text_and_logs_come_as_they_grow_and_the_job_comes_last(world, client):
    job = client.submit(*world.request("writer"), key="a")
    events, seen = client.live(job.job_id), {"output": "", "logs": ""}
    world.write_token(job, 0)
    while not (seen["output"] and seen["logs"].endswith("Token 1")):
        event = next(events)
        seen[event.kind] += event.text
    assert seen["output"] == world.tokens[0]
    world.finish(job)
    *rest, end = events
    assert "".join(it.text for it in rest if it.kind == "output") == "".join(world.tokens[1:])
    assert (end.kind, end.job.output) == ("end", world.tokens)


def test_a_token_and_the_callback_secret_can_be_had(world, client):
    job = client.submit(*world.request(), key="a", user="ann")
    for grant in [{"job_ids": [job.job_id]}, {"user": "ann", "show": ["cost"]}, {"upload": {"bytes_max": 1000}}]:
        token = client.create_token(**grant, expires_in_seconds=60)
        assert token.token.startswith("jrt_") and token.expires_at < datetime.now(UTC) + timedelta(seconds=62)
    with refused(404, "job_not_found"):
        client.create_token(job_ids=[NO_JOB])
    with refused(400, "invalid_request"):
        client.create_token()
    assert client.callback_secret() == client.callback_secret() and client.callback_secret().startswith("whsec_")
    client.wait(job.job_id)
