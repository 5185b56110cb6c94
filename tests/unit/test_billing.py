"""Prices, and the rule that bills each provider job once."""

import csv
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from jobrelay.adapters.replicate import ReplicateAdapter
from jobrelay.ledger.usage import Changes
from jobrelay.lifecycle import facts
from jobrelay.lifecycle.decide import adopt, begin, decide
from jobrelay.lifecycle.pricing import PriceList, amount_for, quoted
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import JobRow, Target
from jobrelay.schemas.render import render_job
from jobrelay.schemas.usage import Usage, UsageRow
from jobrelay.settings.prices import Price
from tests.support.values import settings_with
from tests.unit.test_decide import JOB, POLICY, START
from tests.unit.test_endings import Story


def price_list(**prices):
    return PriceList("EUR", {name: Price(**price) for name, price in prices.items()}, ("ms", 0.001))


def row_for(prices, job_input="{}", **fields):
    row = JobRow(
        job_id=JOB,
        tenant="t",
        key_kind="caller",
        request_key="k",
        request_hash="h",
        provider="p",
        model="m",
        created_at=START,
    )
    row = replace(row, **fields)
    return replace(row, billing=quoted(row, job_input, lambda _: prices))


def priced_story(price, **fields):
    story = Story()
    story.job = begin(row_for(price_list(m=price), **fields), POLICY).job
    return story


def cost_of(job):
    cost = render_job(job, "").cost
    return cost and cost.amount


def test_a_price_is_found_by_name_then_without_its_version_then_by_the_longest_pattern():
    names = ("a/b:1", "a/b", "a/*", "a/c*", "*")
    prices = price_list(**{name: {"per_job": place} for place, name in enumerate(names)})
    assert [prices.find(it).per_job for it in ("a/b:1", "a/b:2", "a/d", "a/cd", "b")] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("count", "amount"),
    [("3", "0.3"), ('"2.5"', "0.25"), ("0.1", "0.01"), ("null", "0.5")]
    + [(odd, None) for odd in ("-1", "1e999", "true", '"NaN"', '"Infinity"', '"five"', "[1]", '{"$after": "$.x"}')],
)
def test_a_unit_of_the_input_is_exact_and_an_odd_one_is_unknown(count, amount):
    prices = price_list(m={"per_unit": {"$.input.n": 0.1}, "unit_defaults": {"$.input.n": 5}})
    (quote,) = row_for(prices, f'{{"n": {count}}}').billing.quotes
    assert quote.reserve == amount_for(quote, "completed", None) == (amount and Decimal(amount))


def test_each_target_is_quoted_for_the_input_that_it_is_sent():
    prices = price_list(m={"per_unit": {"$.input.n": 1}}, other={"per_unit": {"$.input.count": 2}})
    targets = (Target("p", "m"), Target("q", "other", '{"count": "$.n"}'))
    assert [it.fixed for it in row_for(prices, '{"n": 4}', targets=targets).billing.quotes] == [4, 8]


@pytest.mark.parametrize(("model", "cost"), [("deployments/acme/paint", 6), ("acme/paint", 0)])
def test_replicate_bills_the_time_of_a_failed_run_only_on_a_deployment(model, cost):
    settings = settings_with(provider={"prices": {"*": {"per_job": 1, "per_second": 2}}})
    (quote,) = row_for(ReplicateAdapter("replicate", settings).policy.prices, model=model).billing.quotes
    assert amount_for(quote, "failed", '{"predict_time": 3}') == cost


@pytest.mark.parametrize(
    ("price", "end", "said", "cost"),
    [
        ({"per_job": 1, "per_second": 2}, "completed", {"metrics": '{"ms": 1500}'}, "4"),
        ({"per_job": 1, "per_second": 2}, "canceled", {"metrics": '{"ms": 1500}'}, "3"),
        ({"per_job": 1, "per_second": 2}, "failed", {"metrics": '{"ms": 1500}'}, "0"),
        ({"per_job": 1, "billed_ends": ["failed"]}, "failed", {}, "1"),
        ({"per_job": 1, "per_second": 2}, "completed", {}, None),
        (
            {"per_unit": {"$.usage.parts[*].n": "1e-7"}},
            "completed",
            {"metrics": '{"parts": [{"n": 1}, {"n": 2}]}'},
            "0.0000003",
        ),
        ({"per_unit": {"$.input.n": 1}}, "completed", {}, None),
        ({"per_job": 1}, "failed", {"is_empty_success": True}, None),
        ({"reserve": 1}, "completed", {}, None),
        ({"per_job": 1}, "completed", {"cost": "0.70"}, "0.7"),
    ],
)
def test_an_end_costs_the_parts_that_are_billed_for_it(price, end, said, cost):
    job = priced_story(price).accepted(Observation("p1", end, end, **said)).job
    assert cost_of(job) == cost
    assert cost is None or render_job(job, "").cost.basis == ("provider" if "cost" in said else "price_list")


def test_a_create_in_doubt_has_no_cost_until_it_is_proven_absent():
    story = priced_story({"per_job": 2}, if_uncertain="fail").uncertain()
    story.look_up_until(lambda job: job.row.finished_at)
    assert (cost_of(story.job), story.job.row.billing.held) == (None, 2)
    story.look_up(is_absent=True)
    assert (cost_of(story.job), story.job.row.billing.held) == ("0", 0)


def test_a_correction_is_free_and_says_what_it_corrects():
    row = replace(row_for(price_list()), key_kind="correction", retry_of="job_old")
    done = Observation("p1", "succeeded", "completed", metrics='{"ms": 9}', cost="5")
    view = render_job(adopt(row, done, "review", replace(POLICY, prices=price_list(m={"per_job": 1}))).job, "")
    assert (view.cost.amount, view.usage, view.corrects) == ("0", None, "job_old")


def test_a_success_that_was_read_as_a_failure_is_billed_once_it_is_corrected():
    story = priced_story({"per_job": 2}).accepted(Observation("p1", "succeeded", "failed"))
    story.apply(facts.Replayed(JOB, Observation("p1", "succeeded", "completed"), "submit", 1))
    assert cost_of(story.job) == "0"
    for _ in range(2):
        story.apply(facts.Corrected(JOB, "job_new"))
        assert (cost_of(story.job), story.job.row.billing.announced) == ("2", 0)


NEWS = [
    facts.Observed(JOB, Observation(name, state, state), source, attempt)
    for name, attempt in (("resent", 2), ("duplicate", 2), ("first", 1))
    for state, source in (("running", "webhook"), ("completed", "webhook"), ("completed", "poll"))
]


@given(st.permutations([*NEWS, *NEWS]), st.integers(0, len(NEWS) * 2))
def test_a_resend_and_a_duplicate_are_each_billed_once_in_any_order(news, erased_at):
    story = priced_story({"per_job": 1}, if_uncertain="resend")
    assert story.job.row.billing.held == 3
    story.uncertain().look_up_until(lambda job: job.row.attempt == 2)
    story.accepted(Observation("resent", "running", "running"))
    story.look_up(1, proofs=(Observation("first", "running", "running"),))
    totals, announced = Changes(), None
    totals.add(None, story.job.row)
    for fact in [*news[:erased_at], facts.Erased(JOB, "api"), *news[erased_at:]]:
        before = story.job
        story.job = decide(before, fact, story.now, POLICY).job
        totals.add(before.row, story.job.row)
        if story.job.row.finished_at and not before.row.finished_at:
            announced = Decimal(cost_of(story.job) or 0)
    (total,) = totals
    assert (cost_of(story.job), total.jobs, total.unpriced, total.cost, total.held) == ("3", 1, 0, 3, 3)
    assert announced + total.late_cost == 3


@pytest.mark.parametrize("learned_from", ["the topics", "a reply"])
def test_an_attempt_whose_outcome_a_failover_forgot_is_searched_for_and_frees_its_reserve(learned_from):
    story = priced_story({"per_job": 1}).uncertain()
    restored, running = story.job, Observation("p2", "processing", "running")
    published = story.look_up(is_absent=True).accepted(running).job.row
    story.job = restored
    if learned_from == "the topics":
        story.apply(facts.Recovered(JOB, published, "running", ()))
    else:
        story.apply(facts.CreateAccepted(JOB, "submit", 2, running))
    assert story.job.row.billing.held == 2
    job = story.look_up(1, is_absent=True).job
    assert (job.row.billing.held, job.row.attempt, job.row.provider_job_id, job.task("lookup")) == (1, 2, "p2", None)


def test_a_refund_is_a_number_in_a_spreadsheet_and_a_sum_is_text():
    counts = dict.fromkeys(("jobs", "failed", "canceled", "shadows", "unpriced"), 0)
    row = UsageRow(user="-1+1", shadow_cost="0", late_cost="-0.25", **counts)
    sheet = Usage(since=START.date(), until=None, currency="USD", items=[row]).as_csv(["user"])
    [cells] = csv.DictReader(sheet.decode("utf-8-sig").splitlines())
    assert (cells["user"], cells["late_cost"]) == ("'-1+1", "-0.25")
