"""What the console shows of jobs as retention takes their files, their contents and then their history."""

from tests.support.clock import LedgerClock
from tests.support.console import ROUTE, Person, jobs_in
from tests.support.waiting import eventually

SETTINGS = """
[retention]
files_days = 7
history_days = 30
[providers.replicate.prices]
"*" = { per_job = 0.25 }
"""
LISTS = ("", "/jobs", "/jobs?user=ann&tenant=default", "/groups", "/routes", "/spend?by=user", "/reviews", "/log")


async def test_every_page_opens_and_a_reduced_job_is_explained_and_still_costs(idle_relay):
    relay, clock = idle_relay, await LedgerClock.install(idle_relay)
    relay.use_file(SETTINGS + ROUTE)
    await relay.start()
    old = await relay.client.run_on_route("paint/v1", {"prompt": "a fox"}, key="old", user="ann", group="g", timeout=60)
    await eventually(lambda: relay.sql("SELECT 1 FROM jobs HAVING count(finished_at) = 2"))  # Its shadow too.
    page = f"/jobs/{old.job_id}"

    async def after_a_look_at_every_list():
        """Each stage needs a new session, since the ledger's clock has ended the last one."""
        person = await Person.log_in(relay, relay.api_key)
        for path in LISTS:
            await person.get(path)
        return person

    await clock.advance(days=8)
    await relay.when(old, lambda job: job.files_lost)
    words = await (await after_a_look_at_every_list()).reads(page)
    assert "Not kept: $" in words and "Download" not in words and "a fox" in words

    await clock.advance(days=31)
    await clock.advance_until(lambda: relay.sql("SELECT 1 WHERE NOT EXISTS (SELECT FROM jobs)"))
    new = await relay.run(group="g")
    me, stranger = await after_a_look_at_every_list(), await Person.log_in(relay, await relay.new_key("bob"))
    gone = f"{old.job_id} was erased, and retention has removed its history."
    assert gone in await me.reads(page, 404) and gone in await me.reads("/search", 404, q=old.job_id)
    assert gone not in await stranger.reads(page, 404) + await stranger.reads("/search", q=old.job_id)
    await me.post(f"{page}/retry", 404)
    assert jobs_in(await me.get("/jobs", group="g")) == [new.job_id]
    assert "Cost so far 0.50 USD" in await me.reads("/jobs", group="g") and "0.50 USD" in await me.reads("/groups")
