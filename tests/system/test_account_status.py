"""What `jobrelay providers list` says of an account is so."""

from jobrelay.client import calls
from tests.support.metrics import scrape


async def account(relay):
    return (await relay.client.send(calls.providers())).items[0]


async def test_a_halt_is_no_pause_and_a_hold_that_has_run_out_stops_nothing(idle_relay):
    relay = idle_relay
    await relay.start(["api"])
    await relay.sql("UPDATE publisher SET halted = 'for a test'")
    line = (await relay.command("providers", "list")).stdout.splitlines()[1]
    assert line.split() == ["replicate", "halted", "0", "0", "0", "halted:", "for", "a", "test"]
    await relay.sql("UPDATE publisher SET halted = NULL")

    assert (await relay.client.send(calls.steer_provider("replicate", "resume"))).status == "active"
    await relay.sql(
        "UPDATE rate_limits SET hold_reason = 'no credit', held_since = '2001-01-01', held_until = '2001-01-02'"
    )
    assert (await account(relay)).status == "active"
    await scrape(relay.http, until=lambda page: page.total("account_stopped") == 0)
    await relay.submit()
    assert (await account(relay)).status == "held"

    await relay.sql("UPDATE publisher SET checked_on = 'another server'")
    assert (await account(relay)).status == "halted"


async def test_a_job_that_waits_for_a_review_is_not_in_flight(idle_relay):
    relay = idle_relay
    relay.configure({"public_url": None, "timing.poll_interval_seconds_max": 0.5, "timing.copy_stalled_seconds": 1})
    await relay.start()
    await relay.held()
    now = await account(relay)
    assert (now.jobs_unsent, now.jobs_in_flight, now.jobs_in_review) == (0, 1, 0)
    relay.sim.faults.update({"read_5xx": 1})
    await relay.review("provider_unreachable")
    now = await account(relay)
    assert (now.jobs_unsent, now.jobs_in_flight, now.jobs_in_review) == (0, 0, 1)
