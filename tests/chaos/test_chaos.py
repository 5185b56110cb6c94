import pytest

from tests.chaos.run import Run


@pytest.mark.timeout(420)
async def test_every_promise_holds_under_faults(tmp_path):
    """`make chaos` runs the full sizes."""
    outcome = await Run(tmp_path, jobs=500, faults=10, seed=1, say=print).outcome()
    print(outcome)
    assert outcome.breaches[:20] == []
    assert (outcome.ends.total(), outcome.faults.total()) == (500 + outcome.later_jobs, 10)
