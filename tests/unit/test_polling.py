"""The schedule of status reads, in virtual time. The SDK reads every half second, and so lags by a quarter."""

import math
from random import Random
from statistics import fmean

import pytest

from jobrelay.lifecycle.run_times import SAMPLES_MAX, RunTimes, Samples
from tests.support.virtual_polling import Account, Plan, mean

SDK_LAG = 0.25


def steady(seconds, count, seed=0, **options):
    """Jobs whose run times vary by 15% either way, about eight at a time."""
    chance = Random(seed)
    return [Plan(n * seconds / 8, seconds * chance.uniform(0.85, 1.15), **options) for n in range(count)]


def erratic(count, seed=0, **options):
    chance = Random(seed)
    return [Plan(n, 4 * chance.lognormvariate(0, 0.8), **options) for n in range(count)]


def sdk_reads(plans):
    return fmean(math.ceil(plan.run_seconds * 2) for plan in plans)


@pytest.mark.parametrize("is_awaited", [True, False])
@pytest.mark.parametrize("seconds", [3, 12, 45])
def test_a_steady_model_has_half_the_sdks_lag_with_half_its_reads(seconds, is_awaited):
    account = Account()
    account.run(steady(seconds, 300 if seconds == 3 else 100, is_awaited=is_awaited))
    plans = steady(seconds, 100, seed=1, is_awaited=is_awaited)
    lag, reads = mean(account.run(plans))
    assert lag <= SDK_LAG / 2 and reads <= sdk_reads(plans) / 2


def test_an_awaited_job_of_a_new_model_is_never_later_than_the_sdk_can_be():
    plans = [plan._replace(model=str(n)) for n, plan in enumerate(erratic(50, is_awaited=True))]
    results = Account().run(plans)
    assert mean(results).lag < SDK_LAG and max(it.lag for it in results) < 2 * SDK_LAG


def test_awaited_jobs_of_an_erratic_model_lag_less_than_with_the_sdk():
    assert mean(Account().run(erratic(200, is_awaited=True))).lag < SDK_LAG


def test_an_awaited_job_that_fails_early_is_noticed_within_seconds():
    account = Account()
    account.run(steady(600, 30))
    assert max(it.lag for it in account.run([Plan(0, seconds, is_awaited=True) for seconds in (1, 20, 100)])) <= 5


@pytest.mark.parametrize(("before", "after"), [(12, 3), (3, 12)])
def test_a_model_that_changes_is_learned_again(before, after):
    account = Account()
    account.run(steady(before, 130))
    account.run(steady(after, 150))
    assert mean(account.run(steady(after, 60, seed=1))).lag < SDK_LAG


def test_progress_brings_the_last_read_close_to_the_end():
    plans = [plan._replace(model=str(n)) for n, plan in enumerate(steady(100, 20))]
    blind, told = (mean(Account().run([it._replace(shows_progress=shows) for it in plans])) for shows in (False, True))
    assert told.lag < blind.lag / 5 and told.reads < blind.reads * 1.5


def test_a_lost_webhook_is_noticed_soon_after_the_usual_time():
    account = Account(has_webhooks=True)
    assert min(it.lag for it in account.run(steady(3, 10))) > 10
    account.learn("m", [plan.run_seconds for plan in steady(3, 100)])
    results = account.run(steady(3, 50, seed=1))[10:]  # The first of them begin before the next survey.
    assert max(it.lag for it in results) < 7 and mean(results).reads == 1


def test_a_longer_first_wait_asks_for_fewer_reads_of_every_kind():
    plans = steady(12, 60, is_awaited=True)
    assert mean(Account(poll_first_seconds=5).run(plans)).reads < mean(Account().run(plans)).reads / 3


@pytest.mark.parametrize("open_jobs", [500, pytest.param(10_000, marks=pytest.mark.long)])
def test_a_crowded_account_stays_in_its_limit_and_lets_no_result_expire(open_jobs):
    """These are fal's figures at 10,000 jobs. The small case has a twentieth of the jobs, and of the limit."""
    account, chance = Account(open_jobs / 200, keeps_seconds=360), Random(0)
    plans = [Plan(n * 1000 / open_jobs, chance.uniform(1000, 2000)) for n in range(open_jobs)]
    *crowd, awaited = account.run([*plans, Plan(1000, 3, "quick", is_awaited=True)])
    assert max(it.lag for it in crowd) < 360
    assert awaited.lag < 3


def test_a_burst_does_not_make_a_model_look_slow():
    samples, chance = Samples(), Random(0)
    for second in range(10, 20):
        samples.add([second + chance.random() for _ in range(1000)], 1, chance)
    assert len(samples.seconds) == SAMPLES_MAX and 14 < fmean(samples.seconds) < 16


@pytest.mark.parametrize("samples", [[0] * 8, [5] * 200, [0, 0.001, 1, 1, 1, 60, 60, 86_400 * 7]])
def test_any_samples_give_a_curve_that_rises(samples):
    known = RunTimes.of(samples)
    for values in (known.seconds, known.shares):
        assert list(values) == sorted(set(values))
    assert all(known.worth_waiting(age, 0.01) > 0 for age in (0, *known.seconds, 1e9))
