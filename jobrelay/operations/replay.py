"""Reads logged events again with today's adapters, and reports or applies what differs from the ledger."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal, TypeVar

from msgspec import Struct

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.types import AboutNoJob, Unreadable
from jobrelay.ledger.events import Outcome, Replay, Seen, apply_events, job_ids_of, output_changed
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.recovery import Standing, standings
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.observation import FORGOTTEN, ProviderEvent
from jobrelay.schemas.states import is_end
from jobrelay.storage.base import ObjectMissing, Store, read_whole
from jobrelay.streams.intake import PAYLOAD_BYTES_MAX, observation_of, put_in_inbox
from jobrelay.streams.processor import NotAnEvent, decode_event

Batch = TypeVar("Batch")


class Selection(Struct, frozen=True, kw_only=True):
    provider: str | None = None
    tenant: str | None = None
    job_id: str | None = None

    def takes(self, job: Standing | None) -> bool:
        """An erased job is never selected. An event without a job is selected unless a tenant or job is named."""
        if job is None:
            return self.tenant is None and self.job_id is None
        return not job.erased and self.tenant in (None, job.tenant) and self.job_id in (None, job.job_id)


class Difference(Struct, frozen=True):
    kind: Literal["advance", "review", "unmatched", "unreadable"]
    job_id: str | None
    detail: str


async def in_thread(batches: Iterator[Batch]) -> AsyncIterator[Batch]:
    """Iterate over a blocking source in a thread, one batch ahead of the caller."""
    ahead = asyncio.create_task(asyncio.to_thread(next, batches, None))
    while (batch := await ahead) is not None:
        ahead = asyncio.create_task(asyncio.to_thread(next, batches, None))
        yield batch


class Replayer:
    def __init__(self, ledger: Ledger, store: Store, adapters: Mapping[str, Adapter], selection: Selection) -> None:
        self.counts: Counter[str] = Counter()
        self._ledger = ledger
        self.store = store
        self.adapters = adapters
        self._selection = selection

    async def payload_of(self, event: ProviderEvent) -> bytes:
        if event.payload_key:
            return await read_whole(self.store, event.payload_key)
        return (
            bytes(event.payload) if event.payload_latin1 is None else event.payload_latin1.encode("latin-1", "replace")
        )

    async def replay(self, records: Sequence[bytes], mode: Replay) -> list[Difference]:
        """Safe to repeat: applying an event twice changes nothing more."""
        differences: list[Difference] = []
        chosen = await self._choose(await self._reread(records, mode, differences), differences)
        self.counts["chosen"] += len(chosen)
        unsettled = [seen for seen, job in chosen if not _agrees(seen, job)]
        for seen, outcome in zip(unsettled, await apply_events(self._ledger, unsettled, mode), strict=True):
            differences += _differences(seen, outcome)
        self.counts.update(difference.kind for difference in differences)
        return differences

    async def export(self, records: Sequence[bytes], write: Callable[[ProviderEvent], None]) -> None:
        """Pass on each chosen event with its payload inside it, so that it needs no store."""
        events = []
        for record in records:
            with suppress(NotAnEvent):
                events.append(decode_event(record))
        events = [event for event in events if self._selection.provider in (None, event.provider)]
        observed = [(event, event.observation) for event in events if event.observation]
        job_ids = dict(
            zip((id(event) for event, _ in observed), await job_ids_of(self._ledger.database, observed), strict=True)
        )
        owners = [job_ids.get(id(event)) or event.job_id or "" for event in events]
        jobs = await standings(self._ledger.database, set(owners))
        for event, job_id in zip(events, owners, strict=True):
            if self._selection.takes(jobs.get(job_id)):
                if event.payload_key:
                    event.payload_latin1, event.payload_key = (await self.payload_of(event)).decode("latin-1"), None
                self.counts["chosen"] += 1
                write(event)

    async def _reread(self, records: Sequence[bytes], mode: Replay, differences: list[Difference]) -> list[Seen]:
        events, provider = [], self._selection.provider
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
                    events.append((event, event.observation))  # A 404 has no payload to read again.
                    continue
                payload = await self.payload_of(event)
                parsed = adapter.parse(payload)
                if len(payload) > PAYLOAD_BYTES_MAX and event.payload_key is None:
                    event.payload_key = await self._keep_imported(
                        event, parsed.observation.provider_job_id, payload, mode
                    )
                events.append((event, observation_of(adapter, event, parsed)))
            except AboutNoJob:
                continue
            except (NotAnEvent, Unreadable, ObjectMissing) as error:
                differences.append(Difference("unreadable", event.job_id if event else None, str(error)))
        return events

    async def _keep_imported(self, event: ProviderEvent, subject: str, payload: bytes, mode: Replay) -> str:
        return "not stored" if mode == "report" else await put_in_inbox(self.store, event.provider, subject, payload)

    async def _choose(self, events: list[Seen], unreadable: list[Difference]) -> list[tuple[Seen, Standing | None]]:
        job_ids = await job_ids_of(self._ledger.database, events)
        jobs = await standings(
            self._ledger.database, {it for it in (*job_ids, *(it.job_id for it in unreadable)) if it}
        )
        takes = self._selection.takes
        unreadable[:] = [it for it in unreadable if takes(jobs.get(it.job_id or ""))]
        paired = zip(events, (jobs.get(job_id or "") for job_id in job_ids), strict=True)
        return [(seen, job) for seen, job in paired if takes(job)]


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


def _differences(replayed: Seen, outcome: Outcome | Exception) -> list[Difference]:
    event, seen = replayed
    if isinstance(outcome, Exception):
        detail = str(outcome) if isinstance(outcome, JobrelayError) else repr(outcome)
        return [Difference("unreadable", event.job_id, detail)]
    if outcome.job is None:
        return [Difference("unmatched", event.job_id, f"{event.provider} {seen.provider_job_id} is {seen.status}")]
    return [
        Difference(
            "review" if entry.kind == "review" else "advance",
            entry.job_id,
            ": ".join(filter(None, (entry.state, entry.detail))),
        )
        for entry in outcome.entries
    ]
