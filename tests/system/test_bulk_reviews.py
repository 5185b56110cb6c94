"""Many reviews at once, and the provider jobs that a review may not be bound to."""

import asyncio
import time

import orjson
import pytest
from msgspec.structs import replace

from jobrelay.client import ApiError, calls
from jobrelay.ledger.creation import NewJob
from jobrelay.ledger.reads import load_jobs
from jobrelay.lifecycle.facts import Superseded
from jobrelay.schemas.names import new_id
from jobrelay.schemas.views import ActionCost
from jobrelay.service.providers import Providers
from jobrelay.sim.replicate import ReplicateSim
from tests.support.relay import MODEL, without
from tests.support.waiting import each_at_once, eventually

UNPROVABLE = {"lost_create_reply": 1, "missing_webhook": 1, "echo_webhook": False}


async def in_review(relay, prompt, client=None, provider="replicate", candidates=1, **more):
    """The review of a create that was billed and never answered."""
    job = await (client or relay.client).submit(provider, MODEL, {"prompt": prompt, **more}, key=f"{time.time_ns()}")

    async def its_review():
        return next(
            (it for it in await relay.reviews() if it.job_id == job.job_id and len(it.candidates) >= candidates), None
        )

    return await eventually(its_review)


async def refusal_of(work):
    with pytest.raises(ApiError) as refusal:
        await work
    return refusal.value.code


async def test_a_decision_reaches_exactly_the_previewed_reviews_once(idle_relay):
    relay = idle_relay
    second = await relay.add_account("second", ReplicateSim())
    await relay.start()
    for sim in (relay.sim, second):
        sim.faults.update(UNPROVABLE)
    alice = relay.client_with(await relay.new_key("alice"))
    early, elsewhere = await in_review(relay, "early"), await in_review(relay, "elsewhere", provider="second")
    hers = await in_review(relay, "hers", alice)
    key = (await relay.client.get(early.job_id)).request_key
    assert await refusal_of(relay.client.submit("replicate", MODEL, {}, key=key)) == "key_conflict"
    conflict = await relay.review("key_conflict")

    for filters, wanted in [
        ({"reason": "no_proof"}, [early, elsewhere, hers]),
        ({"provider": "second"}, [elsewhere]),
        ({"tenant": "alice"}, [hers]),
        ({"since": hers.opened_at.isoformat()}, [conflict, hers]),
        ({"until": hers.opened_at.isoformat(), "provider": "replicate"}, [early]),
    ]:
        listed = [it.review_id for it in await relay.reviews(**filters)]
        previewed = await relay.client.send(calls.preview_reviews(**filters))
        assert listed == previewed.review_ids == [it.review_id for it in wanted]
    for bad in ({"reason": "bored"}, {"since": "yesterday"}, {"limit": 10_001}):
        assert await refusal_of(relay.client.send(calls.preview_reviews(**bad))) == "invalid_request"

    own = await alice.send(calls.preview_reviews())
    assert (own.review_ids, own.provider_job_ids) == ([hers.review_id], {})
    assert await refusal_of(alice.send(calls.preview_reviews(tenant="default"))) == "operator_required"
    outcome = await alice.send(calls.resolve_many([early.review_id, "nonsense"], "fail", "not hers"))
    assert outcome.resolved == 0 and [it.code for it in outcome.unresolved] == ["review_not_found"] * 2

    preview = await relay.client.send(calls.preview_reviews(provider="replicate"))
    assert (preview.by_reason, preview.by_provider) == ({"no_proof": 2, "key_conflict": 1}, {"replicate": 3})
    assert preview.actions == {
        "bind": ActionCost(2),
        "resend": ActionCost(2, creates=2, may_pay_twice=2),
        "fail": ActionCost(2, jobs_ended=2),
        "dismiss": ActionCost(1),
    }
    relay.sim.faults.update({"lost_create_reply": 0, "missing_webhook": 0})
    late_key = (await relay.client.get(hers.job_id)).request_key
    assert await refusal_of(alice.submit("replicate", MODEL, {}, key=late_key)) == "key_conflict"
    await relay.resolve(hers, "fail")

    for counts in ((1, 0), (0, 1)):
        outcome = await relay.client.send(calls.resolve_many(preview.review_ids * 2, "resend", "the outage is over"))
        assert (outcome.resolved, outcome.already_resolved) == counts
        assert [(it.review_id, it.code) for it in outcome.unresolved] == [
            (conflict.review_id, "action_not_allowed"),
            (hers.review_id, "review_resolved"),
        ]
    assert (await relay.ended(early)).attempt == 2 and len(relay.sim.bills) == 3
    assert (await relay.client.send(calls.resolve_many(preview.review_ids, "dismiss", "read"))).resolved == 1
    assert [(it.job_id, it.reason) for it in await relay.reviews()] == [
        (elsewhere.job_id, "no_proof"),
        (hers.job_id, "key_conflict"),
    ]


async def test_the_commands_preview_and_bind_in_bulk(relay):
    relay.sim.faults.update(UNPROVABLE)
    reviews = await each_at_once(lambda prompt: in_review(relay, prompt), "ab")
    shown = await relay.command("review", "preview", "--reason", "no_proof", "--since", "1h", "--save", "plan.json")
    assert ["resend", "2", "2", "2", "0"] in [line.split() for line in shown.stdout.splitlines()]
    assert (await relay.command("review", "list", "--until", "1h", "--json")).stdout == ""

    apply = "review", "apply", "plan.json", "--reason", "checked", "--action"
    assert "action_not_allowed" in (await relay.command(*apply, "dismiss", expect=1)).stdout
    assert "2 resolved, 0 already" in (await relay.command(*apply, "bind")).stdout
    assert orjson.loads((await relay.command(*apply, "bind", "--json")).stdout)["already_resolved"] == 2
    jobs = await relay.assert_promises(reviews)
    assert [relay.sim.jobs[job.provider_job_id].input["prompt"] for job in jobs] == ["a", "b"]
    (relay.folder / "plan.json").write_text("[]")
    assert "is not from `review preview" in (await relay.command(*apply, "fail", expect=1)).stderr

    submit = "jobs", "submit", "--provider", "replicate", "--model", MODEL, "--input", "{}", "--key", "k"
    ended = await relay.command(*submit, "--if-uncertain", "fail", "--wait", "--json", expect=1)
    assert orjson.loads(ended.stdout)["state"] == "failed" and await relay.reviews() == []


@pytest.mark.parametrize("preamble", ["", "The same long preamble. " * 20], ids=["prompts", "ends of prompts"])
async def test_one_tenants_job_is_not_bound_to_anothers_provider_job(idle_relay, preamble):
    relay = idle_relay
    await relay.start(without("submitter"))
    submitter = await relay.start(["submitter"])
    relay.sim.faults.update(UNPROVABLE)
    alice, bob = [relay.client_with(await relay.new_key(name)) for name in ("alice", "bob")]
    hers, his = await in_review(relay, preamble + "a cat", alice), await in_review(relay, preamble + "a dog", bob)
    await submitter.stop()  # Its search would see the echo below, and close the reviews.
    cat, dog = relay.sim.predictions
    foreign_url = {"webhook": f"{relay.sim.url}/another-application"}
    relay.sim.faults.update({"lost_create_reply": 0, "echo_webhook": True})
    foreign = await relay.foreign_prediction(input={"prompt": preamble + "a cat"}, **foreign_url)
    assert await refusal_of(relay.resolve(hers, "bind", foreign)) == "provider_job_mismatch"

    relay.sim.faults.update({"echo_webhook": False})
    assert await refusal_of(relay.resolve(hers, "bind", dog)) == "provider_job_mismatch"
    assert await refusal_of(relay.resolve(his, "bind", cat)) == "provider_job_mismatch"


async def test_where_a_read_echoes_nothing_the_candidates_decide(relay, monkeypatch):
    relay.sim.faults.update(UNPROVABLE)
    hers, his = await in_review(relay, "a cat"), await in_review(relay, "a dog")
    cat, dog = relay.sim.predictions
    read_for = Providers.read_for

    async def without_echo(*given):
        return replace(await read_for(*given), input=None)

    monkeypatch.setattr(Providers, "read_for", without_echo)
    assert await refusal_of(relay.resolve(hers, "bind", dog)) == "provider_job_mismatch"
    await relay.resolve(hers, "bind", cat)
    await relay.resolve(his, "bind", dog)


async def test_a_provider_job_that_fits_two_jobs_is_bound_only_by_itself(relay):
    relay.sim.faults.update(UNPROVABLE)
    first, _ = await each_at_once(lambda _: in_review(relay, "the same", candidates=2), range(2))
    chosen = first.candidates[0].provider_job_id
    outcome = await relay.client.send(calls.resolve_many([first.review_id], "bind", "why", {first.review_id: chosen}))
    assert [it.code for it in outcome.unresolved] == ["provider_job_ambiguous"]
    assert (await relay.resolve(first, "bind", chosen)).resolution.action == "bind"


@pytest.mark.parametrize("count", [300, pytest.param(10_050, marks=[pytest.mark.long, pytest.mark.timeout(600)])])
async def test_many_reviews_are_previewed_and_resolved(idle_relay, count):
    relay = idle_relay
    await relay.start(without("submitter"))
    ledger = relay.nodes[0].process.ledger
    first = await relay.submit()
    row = (await load_jobs(ledger.database, [first.job_id]))[first.job_id].row
    rows = [replace(row, job_id=new_id("job"), request_key=f"k{it}") for it in range(count)]
    await asyncio.gather(*(ledger.create(NewJob(it, "{}")) for it in rows))
    await asyncio.gather(*(ledger.apply(Superseded(it.job_id, 2)) for it in rows))

    shown = await relay.command("review", "preview", "--save", "plan.json", "--json")
    assert orjson.loads(shown.stdout)["actions"]["resend"] == {
        "reviews": count,
        "creates": count,
        "may_pay_twice": 0,
        "jobs_ended": 0,
    }
    done = await relay.command("review", "apply", "plan.json", "--action", "fail", "--reason", "outdated")
    assert f"{count} resolved" in done.stdout and await relay.reviews() == []
    assert await relay.sql("SELECT count(*) FROM jobs WHERE state = 'failed'") == [(count,)]
