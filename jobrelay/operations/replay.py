"""Reads logged events again with today's adapters, and reports or applies what differs from the ledger."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from msgspec import Struct

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.types import AboutNoJob, Unreadable
from jobrelay.ledger import dead_letters, discards
from jobrelay.ledger.events import Outcome, Replay, Seen, apply_events, job_ids_of, output_changed
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.recovery import Standing, standings
from jobrelay.lifecycle.rules.replaying import open_misreading, result_to_correct_with
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.observation import FORGOTTEN, Observation, ProviderEvent
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.states import ReviewReason, is_end
from jobrelay.storage.base import ObjectMissing, Store, read_whole
from jobrelay.streams.intake import PAYLOAD_BYTES_MAX, observation_of, put_in_inbox
from jobrelay.streams.processor import WINDOW_BYTES, NotAnEvent, decode_event

# After this many records, the writes that are under way get a turn of the event loop.
RECORDS_PER_TURN = 100


class Selection(Struct, frozen=True, kw_only=True):
    provider: str | None = None
    tenant: str | None = None
    job_id: str | None = None

    def takes(self, job: Standing | None) -> bool:
        """An erased job is never selected. An event without a job is selected unless a tenant or job is named."""
        if job is None:
            return self.tenant is None and self.job_id is None
        return not job.erased and self.tenant in (None, job.tenant) and self.job_id in (None, job.job_id)


class Difference(Struct, frozen=True, omit_defaults=True):
    kind: Literal["advance", "review", "correction", "unmatched", "unreadable"]
    job_id: str | None
    detail: str
    reason: ReviewReason | None = None
    corrected_by: str | None = None


class _Read(NamedTuple):
    record: bytes
    event: ProviderEvent
    seen: Observation


class _Unread(NamedTuple):
    record: bytes
    event: ProviderEvent | None
    problem: str

    @property
    def job_id(self) -> str | None:
        return self.event.job_id if self.event else None


class Replayer:
    def __init__(self, ledger: Ledger, store: Store, adapters: Mapping[str, Adapter], selection: Selection) -> None:
        self.counts: Counter[str] = Counter()
        # For each ended job that reads differently and can be corrected, what its correction would change.
        self.correctable: dict[str, str] = {}
        self.ledger = ledger
        self.store = store
        self.adapters = adapters
        self._selection = selection

    async def payload_of(self, event: ProviderEvent) -> bytes:
        if event.payload_key:
            return await read_whole(self.store, event.payload_key)
        return (
            bytes(event.payload) if event.payload_latin1 is None else event.payload_latin1.encode("latin-1", "replace")
        )

    async def replay(self, records: Sequence[bytes], mode: Replay) -> list[tuple[bytes, Difference]]:
        """Return each difference with its record. Safe to repeat: applying an event twice changes nothing more."""
        return await self._apply(*await self._reread(records, mode), mode)

    async def replay_all(self, batches: AsyncIterator[list[bytes]], mode: Replay) -> AsyncIterator[list[Difference]]:
        """Replay a log in order. Its next window is read while PostgreSQL works on this one."""
        applying: asyncio.Task[list[tuple[bytes, Difference]]] | None = None
        try:
            async for read, unread in self._windows(batches, mode):
                found = await applying if applying else []
                applying = asyncio.create_task(self._apply(read, unread, mode))
                yield [difference for _, difference in found]
            if applying:
                yield [difference for _, difference in await applying]
        finally:
            if applying:
                applying.cancel()

    async def _windows(
        self, batches: AsyncIterator[list[bytes]], mode: Replay
    ) -> AsyncIterator[tuple[list[_Read], list[_Unread]]]:
        read, unread, size = list[_Read](), list[_Unread](), 0
        async for records in batches:
            for start in range(0, len(records), RECORDS_PER_TURN):
                more_read, more_unread = await self._reread(records[start : start + RECORDS_PER_TURN], mode)
                read += more_read
                unread += more_unread
                await asyncio.sleep(0)
            size += sum(map(len, records))
            if size >= WINDOW_BYTES:
                yield read, unread
                read, unread, size = [], [], 0
        yield read, unread

    async def _apply(self, read: list[_Read], unread: list[_Unread], mode: Replay) -> list[tuple[bytes, Difference]]:
        chosen, unread = await self._choose(read, unread)
        self.counts["chosen"] += len(chosen)
        unsettled = [(it, job) for it, job in chosen if not _agrees((it.event, it.seen), job)]
        wanted, unread = await self._without_discarded(unsettled, unread)
        found = [(it.record, Difference("unreadable", it.job_id, it.problem)) for it in unread]
        applied = [it.record for it, _ in chosen if it.event.observation is None]
        failed: set[bytes] = set()
        outcomes = await apply_events(self.ledger, [(it.event, it.seen) for it in wanted], mode)
        for it, outcome in zip(wanted, outcomes, strict=True):
            applied.append(it.record)
            if outcome is None:
                continue
            found += [(it.record, difference) for difference in _differences(it, outcome, mode)]
            if isinstance(outcome, Exception):
                failed.add(it.record)
            else:
                self._note_correctable(it, outcome)
        # Finding a record's dead letter takes two hashes of it, and most ledgers have none.
        if mode == "apply" and applied and await dead_letters.ids(self.ledger.database, limit=1):
            await dead_letters.remove(self.ledger.database, set(applied) - failed)
        return found

    def _note_correctable(self, read: _Read, outcome: Outcome) -> None:
        then, now = read.event.observation, read.seen
        if then and (then.state, then.output) == (now.state, now.output):
            return  # A result that came after a cancel or a deadline was not misread, so a person decides on it.
        if (job := outcome.after) is None or (review := open_misreading(job.reviews)) is None:
            return
        if result := result_to_correct_with(job, review, self.ledger.policy_of(job.row.provider)):
            end = result.state if is_end(result.state) else "the end that its provider reports"
            held = sum(asset.position is not None for asset in job.assets)
            self.correctable[job.row.job_id] = f"{job.row.state} to {end}; files held: {held}. {review.detail}"

    async def export(self, records: Sequence[bytes], write: Callable[[ProviderEvent], None]) -> None:
        """Pass on each chosen event with its payload inside it, so that it needs no store."""
        events = []
        for record in records:
            with suppress(NotAnEvent):
                events.append(decode_event(record))
        events = [event for event in events if self._selection.provider in (None, event.provider)]
        observed = [(event, event.observation) for event in events if event.observation]
        job_ids = dict(
            zip((id(event) for event, _ in observed), await job_ids_of(self.ledger.database, observed), strict=True)
        )
        owners = [job_ids.get(id(event)) or event.job_id or "" for event in events]
        jobs = await standings(self.ledger.database, set(owners))
        for event, job_id in zip(events, owners, strict=True):
            if self._selection.takes(jobs.get(job_id)):
                if event.payload_key:
                    event.payload_latin1, event.payload_key = (await self.payload_of(event)).decode("latin-1"), None
                self.counts["chosen"] += 1
                write(event)

    async def _reread(self, records: Sequence[bytes], mode: Replay) -> tuple[list[_Read], list[_Unread]]:
        read, unread, provider = [], [], self._selection.provider
        for record in records:
            event = None
            try:
                event = decode_event(record)
                if provider not in (None, event.provider):
                    continue
                adapter = self.adapters.get(event.provider)
                if adapter is None:
                    raise Unreadable(f"No provider is named {event.provider!r} in the settings.")
                if event.observation and event.observation.status == FORGOTTEN:
                    read.append(_Read(record, event, event.observation))  # A 404 has no payload to read again.
                    continue
                payload = await self.payload_of(event)
                parsed = adapter.parse(payload)
                if len(payload) > PAYLOAD_BYTES_MAX and event.payload_key is None:
                    event.payload_key = await self._keep_imported(
                        event, parsed.observation.provider_job_id, payload, mode
                    )
                read.append(_Read(record, event, observation_of(adapter, event, parsed)))
            except AboutNoJob:
                continue
            except (NotAnEvent, Unreadable, ObjectMissing) as error:
                unread.append(_Unread(record, event, str(error)))
        return read, unread

    async def _keep_imported(self, event: ProviderEvent, subject: str, payload: bytes, mode: Replay) -> str:
        return "not stored" if mode == "report" else await put_in_inbox(self.store, event.provider, subject, payload)

    async def _choose(
        self, read: list[_Read], unread: list[_Unread]
    ) -> tuple[list[tuple[_Read, Standing | None]], list[_Unread]]:
        job_ids = await job_ids_of(self.ledger.database, [(it.event, it.seen) for it in read])
        # Erasure deletes a large payload, and the event then names its job only by what was first read of it.
        logged = {it.record: (it.event, it.event.observation) for it in unread if it.event and it.event.observation}
        owners = {it.record: it.job_id for it in unread}
        owners.update(zip(logged, await job_ids_of(self.ledger.database, list(logged.values())), strict=True))
        jobs = await standings(self.ledger.database, {it for it in (*job_ids, *owners.values()) if it})
        takes = self._selection.takes
        paired = zip(read, (jobs.get(job_id or "") for job_id in job_ids), strict=True)
        return (
            [(it, job) for it, job in paired if takes(job)],
            [it for it in unread if takes(jobs.get(owners[it.record] or ""))],
        )

    async def _without_discarded(
        self, read: list[tuple[_Read, Standing | None]], unread: list[_Unread]
    ) -> tuple[list[_Read], list[_Unread]]:
        """An event that was discarded as unmatched counts again once it has a job."""
        if not (read or unread) or not await discards.exist(self.ledger.database):
            return [it for it, _ in read], unread
        marks = {it.record: {discards.of_letter(it.record, it.event)} for it in unread}
        for it, job in read:
            marks[it.record] = {discards.of_letter(it.record, it.event)}
            if job is None:
                marks[it.record].add(discards.of_unmatched(it.event.provider, it.seen.provider_job_id, it.seen.status))
        discarded = await discards.among(self.ledger.database, set().union(*marks.values()))
        left_out = {record for record, fingerprints in marks.items() if not fingerprints.isdisjoint(discarded)}
        self.counts["discarded"] += len(left_out)
        return [it for it, _ in read if it.record not in left_out], [it for it in unread if it.record not in left_out]


def _agrees(replayed: Seen, job: Standing | None) -> bool:
    """Whether `decide` is sure to change nothing, so that the event's job need not be locked and loaded.

    This repeats a part of `decide`, and a property test compares the two. It pays for itself: a replay into a current
    ledger takes little more than half the time.
    """
    event, seen = replayed
    if job is None or job.latched is None or seen.provider_job_id != job.provider_job_id:
        return False
    if seen.state is None or seen.status == FORGOTTEN:
        return True
    if is_end(seen.state) or seen.status == job.provider_status:
        return seen.state == job.latched and not output_changed(event, seen)
    return True


def _differences(read: _Read, outcome: Outcome | Exception, mode: Replay) -> Iterator[Difference]:
    event, seen = read.event, read.seen
    if isinstance(outcome, Exception):
        detail = str(outcome) if isinstance(outcome, JobrelayError) else repr(outcome)
        yield Difference("unreadable", event.job_id, detail)
    elif outcome.before is None or outcome.after is None:
        yield Difference("unmatched", event.job_id, f"{event.provider} {seen.provider_job_id} is {seen.status}")
    else:
        for entry in outcome.entries:
            if entry.kind != "review":
                yield Difference("advance", entry.job_id, ": ".join(filter(None, (entry.state, entry.detail))))
        yield from _review_differences(outcome.before, outcome.after, mode)


def _review_differences(before: JobRecord, after: JobRecord, mode: Replay) -> Iterator[Difference]:
    """The timeline tells of a review as opened or closed, which a dry run must not repeat."""
    known = {review.review_id: review for review in before.reviews}
    for review in after.reviews:
        old = known.get(review.review_id)
        if old is None:
            change = f"{review.review_id} opened" if mode == "apply" else "a review would open"
            yield Difference("review", review.job_id, f"{change} ({review.reason}): {review.detail}", review.reason)
        elif review.resolution and not old.resolution:
            change = "closed" if mode == "apply" else "would close"
            yield Difference("review", review.job_id, f"{review.review_id} {change}: {review.resolution.reason}")
