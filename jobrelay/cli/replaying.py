"""The work of `jobrelay replay` and `jobrelay recover`."""

import asyncio
import gc
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from datetime import datetime
from functools import partial
from pathlib import Path

import msgspec
from rich.progress import Progress

from jobrelay.cli.opening import open_ledger
from jobrelay.cli.output import add_stage, plain, print_above, print_fields, print_json, progress_bar, tell
from jobrelay.kafka.identity import describe_topics
from jobrelay.kafka.reader import Bounds, oldest_time, plan, read_in_stage
from jobrelay.kafka.topics import COMPLETIONS, EVENTS, completion_topic, completion_topics, require_topics, topic
from jobrelay.ledger import actions, waiting
from jobrelay.ledger.events import Replay
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.recovery import standings
from jobrelay.operations.backfill import Backfill
from jobrelay.operations.corrections import correct_all
from jobrelay.operations.group_events import republish_groups
from jobrelay.operations.recover import recover
from jobrelay.operations.replay import Difference, Replayer, Selection
from jobrelay.runtime.loops import supervise
from jobrelay.runtime.threads import in_thread
from jobrelay.schemas.actions import ActionName, by_command
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.names import new_id
from jobrelay.schemas.observation import ProviderEvent
from jobrelay.settings import Settings
from jobrelay.streams.fit import check_ledger

FILE_BATCH_BYTES = 4 * 1024 * 1024


@asynccontextmanager
async def open_replayer(settings: Settings, selection: Selection) -> AsyncIterator[tuple[Ledger, Replayer]]:
    async with open_ledger(settings, selection.provider) as (ledger, store, adapters):
        # Batches hold many short-lived objects and no cycles, so collections would only walk them in vain.
        gc.freeze()
        gc.set_threshold(1_000_000)
        stop = asyncio.Event()
        signaling = asyncio.create_task(supervise({"signals": ledger.signals.run}, stop))
        try:
            if selection.job_id and not await standings(ledger.database, [selection.job_id]):
                raise JobrelayError(f"There is no job {selection.job_id!r}.")
            yield ledger, Replayer(ledger, store, adapters, selection)
        finally:
            stop.set()
            await signaling


async def _log_start(ledger: Ledger, name: ActionName, selection: Selection, bounds: Bounds, **more: object) -> None:
    narrowed = msgspec.structs.asdict(bounds) | {"from_offset": bounds.from_offset or None}
    action = by_command(name, selection.tenant, selection.job_id, provider=selection.provider, **narrowed, **more)
    await actions.record_start(ledger.database, action)


def _say_reach(settings: Settings, stream: str) -> None:
    oldest = oldest_time(settings.kafka, topic(settings.kafka, stream))
    tell(f"The log reaches back to {plain(oldest)}." if oldest else "The log is empty.")


def _from_log(settings: Settings, bounds: Bounds, progress: Progress) -> Iterator[list[bytes]]:
    spans = plan(settings.kafka, [topic(settings.kafka, EVENTS)], bounds)
    for batch in read_in_stage(settings.kafka, spans, partial(add_stage, progress), "Events"):
        yield [message.value() or b"" for message in batch]


def _from_file(path: Path, progress: Progress) -> Iterator[list[bytes]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            advance = add_stage(progress, "Bytes", path.stat().st_size)
            while lines := file.readlines(FILE_BATCH_BYTES):
                yield [line.encode() for line in lines if not line.isspace()]
                advance(sum(map(len, lines)))
    except OSError as error:
        raise JobrelayError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise JobrelayError(f"{path} is not UTF-8, so it is not as `replay --export` wrote it.") from None


class _Report:
    """Prints and counts each difference once. A dry run finds one again in each batch that repeats its event."""

    def __init__(self, progress: Progress, as_json: bool) -> None:
        self.counts: Counter[str] = Counter()
        self._progress = progress
        self._as_json = as_json
        self._seen: set[int] = set()

    def add(self, differences: Iterable[Difference]) -> None:
        for difference in differences:
            if difference.kind != "unreadable" and hash(difference) in self._seen:
                continue
            self._seen.add(hash(difference))
            self.counts[difference.kind] += 1
            if self._as_json:
                print_json([difference])
            else:
                line = f"{difference.kind:10}  {plain(difference.job_id or '-'):30}  {plain(difference.detail)}"
                print_above(self._progress, line)


async def replay(
    settings: Settings, source: Bounds | Path, selection: Selection, mode: Replay, correct: bool, as_json: bool
) -> None:
    async with open_replayer(settings, selection) as (ledger, replayer):
        if mode == "apply":
            bounds, origin = (source, None) if isinstance(source, Bounds) else (Bounds(), "a file")
            await _log_start(ledger, "replay.apply", selection, bounds, imports=origin)
        with progress_bar() as progress:
            report, correctable = _Report(progress, as_json), replayer.correctable
            batches = (
                _from_file(source, progress) if isinstance(source, Path) else _from_log(settings, source, progress)
            )
            async for batch in replayer.replay_all(in_thread(batches), mode):
                report.add(
                    it for it in batch if not (correct and it.reason == "replay_differs" and it.job_id in correctable)
                )
            # Corrections come last, because a later event may hold the end that one needs.
            if correct and correctable:
                advance = add_stage(progress, "Corrections", len(correctable))
                async for differences in correct_all(ledger, correctable, mode):
                    report.add(differences)
                    advance(len(differences))
    if isinstance(source, Bounds):
        _say_reach(settings, EVENTS)
    found = ", ".join(f"{kind} {count}" for kind, count in sorted(report.counts.items()))
    is_pending = mode == "report" and report.counts.keys() - {"unreadable"}
    ending = " Nothing was changed; --apply does that." if is_pending else ""
    tell(f"{replayer.counts['chosen']} events replayed. Differences: {found or 'none'}.{ending}")
    if replayer.counts["discarded"]:
        tell(f"Discarded events that were left out: {replayer.counts['discarded']}.")
    if correctable and not correct:
        tell(f"Misread ends that are not corrected: {len(correctable)}. --correct lists them.")


async def export(settings: Settings, bounds: Bounds, selection: Selection, path: Path) -> None:
    def write(event: ProviderEvent) -> None:
        file.write(msgspec.json.format(msgspec.json.encode(event), indent=-1) + b"\n")

    draft = path.with_name(f"{path.name}.part")
    async with open_replayer(settings, selection) as (ledger, replayer):
        await _log_start(ledger, "replay.export", selection, bounds)
        try:
            draft.touch(mode=0o600)
            with draft.open("wb") as file, progress_bar() as progress:
                async for records in in_thread(_from_log(settings, bounds, progress)):
                    await replayer.export(records, write)
            draft.replace(path)
        except OSError as error:
            raise JobrelayError(f"Cannot write {path}: {error.strerror}.") from None
    _say_reach(settings, EVENTS)
    tell(f"{replayer.counts['chosen']} events written to {path}.")


async def send_to_topic(settings: Settings, bounds: Bounds, selection: Selection, target: str) -> None:
    async with open_replayer(settings, selection) as (ledger, _):
        backfill = Backfill(settings, ledger.database, target, bounds, selection)
        await _log_start(ledger, "replay.to_topic", selection, bounds, topic=target)
        with progress_bar() as progress:
            sent = await backfill.run(partial(add_stage, progress))
    _say_reach(settings, COMPLETIONS)
    tell(f"{sent} completions sent to {target}.")


async def republish(settings: Settings, since: datetime, until: datetime | None, selection: Selection) -> None:
    async with open_replayer(settings, selection) as (ledger, _):
        await _log_start(ledger, "replay.republish", selection, Bounds(since=since, until=until))
        chosen = {"tenant": selection.tenant, "provider": selection.provider, "job_id": selection.job_id}
        count = await waiting.republish(ledger.database, partial(completion_topic, settings), since, until, **chosen)
        tell(f"{count} completions are queued. The publisher sends those that Kafka lacks, with their first ids.")
        if not (selection.provider or selection.job_id):
            count = await republish_groups(ledger, since, until, selection.tenant)
            tell(f"{count} events of groups were missing, and are queued.")


async def run_recovery(settings: Settings, force: bool, as_json: bool) -> None:
    async with open_replayer(settings, Selection()) as (ledger, replayer):
        topics = await asyncio.to_thread(describe_topics, settings)
        require_topics(settings, topics.ids)
        if (await check_ledger(ledger.database, settings, topics)).verdict == "fits" and not force:
            tell("The ledger fits the topics, so nothing was done. If it was restored all the same, add --force.")
            return
        await actions.record_start(ledger.database, by_command("ledger.recover", forced="yes" if force else None))
        with progress_bar() as progress:
            stage = partial(add_stage, progress)
            outcome = await recover(ledger, replayer.store, replayer.adapters, new_id("command"), stage, force=force)
    if as_json:
        print_json([outcome])
    else:
        fields = msgspec.structs.asdict(outcome) | {"topics_lost": ", ".join(outcome.topics_lost) or "none"}
        print_fields({name.replace("_", " "): value for name, value in fields.items()})
    tell(
        "Recovered. Running processes go on by themselves. Creates without proof will appear in `jobrelay review list`."
    )
    if not set(outcome.topics_lost).isdisjoint(completion_topics(settings)):
        tell("Subscribers may have missed completions. To send them again: `jobrelay replay --republish --since TIME`.")
