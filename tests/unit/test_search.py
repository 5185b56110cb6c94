"""What a search of a busy account's list costs, and what it survives."""

import asyncio
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw, json

from jobrelay.adapters.types import Listing, Record, Traits, Unreadable
from jobrelay.net.http import CallFailed
from jobrelay.operations.orphans import search_if_due
from jobrelay.schemas.observation import Observation
from jobrelay.workers.matching import InputIndex, has_other_input
from jobrelay.workers.search import Search, Searcher

START = datetime(2026, 1, 1, tzinfo=UTC)


def at(seconds):
    return START + timedelta(seconds=seconds)


class BusyAccount:
    """Its list has a job for each second, ten to a page, newest first. `before_page` may fail or hold a call."""

    name = "busy"
    traits = Traits(lists_by_time=True)

    def __init__(self, before_page):
        self.adapter, self.pages_read, self._before_page = self, [], before_page

    async def paced(self, call):
        return await call()

    async def find(self, where, after, before, cursor):
        first, end = (int((it - START).total_seconds()) for it in (after, before))
        end = int(cursor or end)
        await self._before_page(end)
        self.pages_read.append(end)
        seconds = range(end - 1, max(first, end - 10) - 1, -1)
        records = [Record(Observation(str(it), "starting", "queued"), b"", created_at=at(it)) for it in seconds]
        return Listing(records, str(end - 10) if end - 10 > first else None)


def searcher_of(account):
    return Searcher(account, SimpleNamespace(rows=lambda *_, **__: asyncio.sleep(0, [])))


async def find(searcher, second):
    def is_it(record):
        return record.created_at == at(second)

    search = await searcher.search(Search("jobs", at(second - 20), at(second + 20), is_it, needs_cover=False))
    return [it.observation.provider_job_id for it in search.hits]


async def test_a_page_that_fails_is_read_again_and_the_others_are_not(monkeypatch):
    monkeypatch.setattr("jobrelay.workers.search.PAGE_RETRY_SECONDS", 0)
    failures = [CallFailed("503")] * 3

    async def fail_for_a_while(end):
        if end == 30 and failures:
            raise failures.pop()

    account = BusyAccount(fail_for_a_while)
    searcher = searcher_of(account)
    assert await asyncio.gather(find(searcher, 30), find(searcher, 30)) == [["30"], ["30"]]
    assert (account.pages_read, failures) == ([50, 40, 30, 20], [])


async def test_a_search_does_not_wait_for_those_of_another_time():
    released = asyncio.Event()
    searcher = searcher_of(BusyAccount(lambda end: released.wait() if end < 100 else asyncio.sleep(0)))
    held = asyncio.create_task(find(searcher, 30))
    await asyncio.sleep(0)
    assert await asyncio.wait_for(find(searcher, 3000), 30) == ["3000"]
    released.set()
    assert await held == ["30"]


async def test_a_thousand_searches_of_a_long_span_share_one_pass_whose_parts_are_read_side_by_side():
    reading, most_at_once = 0, 0

    async def count(_):
        nonlocal reading, most_at_once
        reading += 1
        most_at_once = max(most_at_once, reading)
        await asyncio.sleep(0.001)
        reading -= 1

    def search_for(second):
        moment = at(second)
        return Search("jobs", at(0), at(990), lambda it: it.created_at == moment, False, timedelta(seconds=10))

    account = BusyAccount(count)
    searcher = searcher_of(account)
    searches = await asyncio.gather(*(searcher.search(search_for(second)) for second in range(1000)))
    assert [{hit.observation.provider_job_id for hit in it.hits} for it in searches] == [
        {str(it)} for it in range(1000)
    ]
    assert most_at_once == 16 and len(account.pages_read) < 130


TEXTS = st.builds(
    lambda start, word, end: start + word + end,
    st.sampled_from(["", "a fox ", "a  fox ", "long " * 17, "long " * 30, "https://"]),
    st.sampled_from(["", "one", "two", "***"]),
    st.sampled_from(["", "...", "." * 40]),
)
INPUTS = st.dictionaries(st.sampled_from(["prompt", "style"]), TEXTS | st.integers(1, 2)).map(json.encode)


@settings(max_examples=400)
@given(st.lists(INPUTS, max_size=8), INPUTS)
def test_the_index_leaves_out_only_creates_whose_input_plainly_differs(sent, echoed):
    record = Record(Observation("1", "starting"), b"", input=Raw(echoed))
    narrowed = set(InputIndex((it, it.decode()) for it in sent).narrowed(record))
    assert narrowed >= {it for it in sent if not has_other_input(record, it.decode())}


def test_the_index_finds_one_create_among_many():
    index = InputIndex((it, f'{{"prompt": "job {it}", "style": "x"}}') for it in range(1000))
    assert list(index.narrowed(Record(Observation("1", "starting"), b"", input=Raw(b'{"prompt": "job  12"}')))) == [12]


async def search_after_a_recovery(account, models):
    """Return whether the search was recorded as done."""
    answers, asked = {"orphans_since": [(at(0), at(1))], "recent_models": [(it,) for it in models]}, []

    async def rows(statement, **_):
        asked.append(statement)
        return answers.get(statement, [])

    timing = SimpleNamespace(settle_seconds=1)
    ledger = SimpleNamespace(database=SimpleNamespace(rows=rows), settings=SimpleNamespace(timing=timing, routes={}))
    await search_if_due(ledger, [account])
    return asked[-1] == "orphans_searched"


async def test_the_search_after_a_recovery_passes_over_a_model_that_the_settings_no_longer_describe():
    searched = []

    class Account(BusyAccount):
        def where_to_find(self, model, job_input):
            if model == "removed":
                raise Unreadable("It has no such action.")
            return f"jobs of {model}"

        async def find(self, where, *_):
            searched.append(where)
            return Listing([], None)

    assert await search_after_a_recovery(Account(None), ["removed", "kept"]) and searched == ["jobs of kept"]


async def test_a_listed_job_that_can_never_be_read_is_reported_and_the_search_ends(monkeypatch):
    parked = []

    class Account(BusyAccount):
        policy = SimpleNamespace(has_webhooks=True)

        def where_to_find(self, model, job_input):
            return "jobs"

        async def find(self, *_):
            return Listing([Record(Observation(it, "starting"), b"") for it in ("broken", "a stranger's")], None)

        async def read(self, job):
            if job.id == "broken":
                raise CallFailed("It answered 500.")
            return Record(Observation(job.id, "starting"), b"")

    async def park(ledger, provider, seen, origin):
        parked.append((seen.provider_job_id, origin))

    monkeypatch.setattr("jobrelay.workers.search.PAGE_RETRY_SECONDS", 0)
    monkeypatch.setattr("jobrelay.ledger.events.park", park)
    assert await search_after_a_recovery(Account(None), ["model"]) and parked == [("broken", "unknown")]
