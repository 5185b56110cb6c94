import pytest

from tests.chaos.run import Run


@pytest.mark.parametrize(
    ("jobs", "faults", "brokers"),
    [
        pytest.param(500, 10, 1, marks=pytest.mark.timeout(420)),
        pytest.param(50_000, 200, 1, marks=[pytest.mark.long, pytest.mark.timeout(3600)]),
        pytest.param(3000, 46, 3, marks=[pytest.mark.long, pytest.mark.timeout(1800)]),
    ],
)
async def test_every_promise_holds_under_faults(tmp_path, jobs, faults, brokers):
    outcome = await Run(tmp_path, jobs=jobs, faults=faults, brokers=brokers, seed=1, say=print).outcome()
    print(outcome)
    assert outcome.breaches[:20] == []
    assert (outcome.ends.total(), outcome.faults.total()) == (jobs + outcome.later_jobs, faults)
    assert outcome.ends["completed"] > jobs * 0.85
