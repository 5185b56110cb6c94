"""Has today's adapter read a recording's exchanges again, with no network, key or server."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from jobrelay.adapters.registry import open_adapters
from jobrelay.recording.accounts import tables_for, with_stand_ins, without_servers
from jobrelay.recording.masking import Masker
from jobrelay.recording.records import Recording, Step, load_recording
from jobrelay.recording.shortening import shortened
from jobrelay.recording.steps import Steps
from jobrelay.recording.transports import Player, transports_from
from jobrelay.schemas.errors import JobrelayError
from jobrelay.settings import Settings

VALUE_CHARS_MAX = 300


class Difference(Struct, frozen=True):
    step: int  # Counted from 1.
    kind: str
    detail: str


def replay(
    path: str | Path, config: str | Path | None = None, on_step: Callable[[Step], None] = lambda step: None
) -> list[Difference]:
    """Return each way in which a request or a reading is no longer as recorded.

    The account is the recorded one, or the one of that name in `config`. This runs an event loop of its own.
    """
    recording = load_recording(Path(path))
    if not recording.steps_of("upload", "create"):
        raise JobrelayError(f"{path} holds no call that was answered, so there is nothing to replay.")
    settings = _settings(recording, Path(config) if config else None)
    with TemporaryDirectory() as folder:
        return asyncio.run(_replay(recording, settings, Path(folder), on_step))


def _settings(recording: Recording, config: Path | None) -> Settings:
    name, recorded = recording.provider, with_stand_ins(recording.account)
    tables = tables_for(name, config, os.environ) if config else {"providers": {name: recorded}}
    for secret in {"api_key", "webhook_secret"} & set(recorded):
        tables["providers"][name].setdefault(secret, recorded[secret])
    # Some adapters insist on a public_url. No order is made from it.
    return without_servers(tables | {"public_url": "https://jobrelay.invalid"})


async def _replay(
    recording: Recording, settings: Settings, folder: Path, on_step: Callable[[Step], None]
) -> list[Difference]:
    adapter, masker = open_adapters(settings)[recording.provider], Masker(settings)
    player, steps, differences = Player(recording.steps, masker), Steps(adapter, settings, recording, folder), []
    try:
        await steps.store.prepare()
        with transports_from(lambda **_: player):
            for number, recorded in enumerate(recording.steps, 1):
                broke_off = any(it.failure for it in recorded.exchanges)
                # An interrupted step has no reading, and only the start of a resumed download was kept.
                if not recorded.reading or (broke_off and recorded.kind == "file"):
                    continue
                step = Step(recorded.kind, recorded.given, recorded.exchanges, seconds=recorded.seconds)
                calls = [] if step.kind == "webhook" else recorded.exchanges
                player.begin(calls, compares_bodies=not step.given.get("files"))
                await steps.take(step)
                step = masker.step(step)
                step.measured = recorded.measured
                on_step(step)
                # The words for a broken connection are our own client's, which a replay does not run.
                found = [*player.end(), *_changes(recorded, step, ignored="problem" if broke_off else None)]
                differences += [Difference(number, step.kind, detail) for detail in found]
    finally:
        await adapter.close()
        await steps.store.close()
    return differences


def _changes(recorded: Step, step: Step, ignored: str | None) -> list[str]:
    before, now = recorded.reading, step.reading
    changed = [name for name in before | now if name != ignored and before.get(name) != now.get(name)]
    return [f"reads {name} as {_shown(now.get(name))}, where it read {_shown(before.get(name))}" for name in changed]


def _shown(value: object) -> str:
    return "nothing" if value is None else shortened(str(value), VALUE_CHARS_MAX)
