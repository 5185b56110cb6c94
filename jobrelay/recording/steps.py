"""Has an adapter take one step of a job, and says how it read the answers. A run and its replay share this."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, assert_never

from msgspec.structs import replace

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.input_files import hand_over
from jobrelay.adapters.outputs import OutputFile
from jobrelay.adapters.runpod import RunpodAdapter
from jobrelay.adapters.types import InputFile, NoSuchJob, NotNow, Order, ProviderJob, Record, Rejected, Unreadable
from jobrelay.finalizer.file_copy import FileCopier
from jobrelay.finalizer.writer import FileWriter
from jobrelay.ledger.claims import Claim
from jobrelay.net.http import CallFailed, NotSent
from jobrelay.recording.masking import INLINE_FILE
from jobrelay.recording.records import Recording, Step
from jobrelay.schemas.errors import JobrelayError, Refusal
from jobrelay.schemas.paths import json_path
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.states import is_end
from jobrelay.schemas.text import JsonText, parse_leniently
from jobrelay.settings import Settings
from jobrelay.storage.directory import DirectoryStore
from jobrelay.workers.matching import has_same_input

UNKNOWN_ID = "00000000-0000-0000-0000-000000000000"
# What a failed step was read as. The first class that fits counts.
OUTCOMES: tuple[tuple[type[JobrelayError], str], ...] = (
    (NotNow, "the account or model must wait"),
    (NoSuchJob, "not found"),
    (Rejected, "refused"),
    (NotSent, "not sent"),
    (CallFailed, "uncertain"),
    (Unreadable, "unreadable"),
    (JobrelayError, "refused"),
)

Reading = dict[str, Any]


class Steps:
    def __init__(self, adapter: Adapter, settings: Settings, recording: Recording, store_folder: Path) -> None:
        self.job: ProviderJob | None = None
        self.end: Record | None = None  # The first report of an end that lacks nothing.
        self.files: dict[str, OutputFile] = {}  # Those of the end, by their JSONPaths.
        self.input_files: Mapping[str, InputFile] = {}  # A replay has none, and sends one byte for each.
        self.store = DirectoryStore(store_folder)
        self._adapter = adapter
        self._recording = recording
        self._input: JsonText | None = None
        claim = Claim(JobRecord(recording.as_row()), "file", None, None)
        self._copier = FileCopier(adapter, FileWriter(settings, self.store), claim, {})

    async def take(self, step: Step) -> None:
        """Fill in the step's `reading` and `measured`."""
        try:
            reading = await self._take(step)
        except JobrelayError as error:
            outcome = next(words for kind, words in OUTCOMES if isinstance(error, kind))
            reading = {"outcome": outcome, "problem": str(error)}
        step.reading = {name: value for name, value in reading.items() if value not in (None, [])}

    async def _take(self, step: Step) -> Reading:
        match step.kind:
            case "upload":
                return {"url": await hand_over(self._adapter, self._input_file(**step.given))}
            case "create":
                return await self._create(**step.given)
            case "read":
                return self._reading(await self._adapter.read(self._created))
            case "webhook":
                return self._webhook(step)
            case "list":
                return await self._list(step)
            case "cancel" | "late_cancel":
                return await self._cancel(is_late=step.kind == "late_cancel")
            case "file":
                return await self._file(step)
            case "unknown_job":
                unknown = replace(self._created, id=UNKNOWN_ID, handle=None)
                return {"status": (await self._adapter.read(unknown)).observation.status}
            case _:
                assert_never(step.kind)

    @property
    def _created(self) -> ProviderJob:
        if self.job is None:
            raise Refusal(400, "invalid_request", "The create's reply named no job.")
        return self.job

    def _input_file(self, link: str, name: str, content_type: str) -> InputFile:
        return self.input_files.get(link) or InputFile.holding(name, content_type, b"-")

    async def _create(self, input: JsonText, files: list[dict[str, str]]) -> Reading:
        async def load_input() -> JsonText:
            return input

        recording, self._input = self._recording, input
        given = {file["link"]: self._input_file(**file) for file in files}
        order = Order(recording.model, input, recording.reference, recording.webhook_url, given)
        record = await self._adapter.create(order)
        seen = record.observation
        self.job = ProviderJob(seen.provider_job_id, order.model, seen.handle, order.reference, load_input)
        return self._reading(record)

    def _webhook(self, step: Step) -> Reading:
        """A signature cannot be checked again without its secret, so `given` holds the verdict."""
        if refusal := step.given.get("refusal"):
            return {"outcome": "refused", "problem": refusal}
        record = self._adapter.parse(step.exchanges[0].request.content)
        seen = record.observation
        if seen.provider_job_id != self._created.id:
            raise Unreadable(f"It is about another job, {seen.provider_job_id}.")
        if self._adapter.traits.webhooks_are_hints and self._adapter.traits.can_read:
            return {"id": seen.provider_job_id, "status": seen.status, "state": seen.state, "only_a_hint": True}
        # Where there is a status call, a read ends the run, so that both are seen.
        return self._reading(record, may_end=not self._adapter.traits.can_read)

    async def _list(self, step: Step) -> Reading:
        where = self._adapter.where_to_find(self._recording.model, self._input) or ""
        after, before = (datetime.fromisoformat(step.given[name]) for name in ("after", "before"))
        page = await self._adapter.find(where, after, before, None)
        times = [record.created_at for record in page.records if record.created_at]
        step.measured = {"has_more": page.next_cursor is not None}
        if len(set(times)) > 1:
            step.measured["newest_first"] = times == sorted(times, reverse=True)
        ours = next((it for it in page.records if it.observation.provider_job_id == self._created.id), None)
        if ours is None:
            return {"listed": False}
        return {"listed": True, "echoes_input": has_same_input(ours, self._input) or None, **self._names(ours)}

    async def _cancel(self, *, is_late: bool) -> Reading:
        if is_late and isinstance(self._adapter, RunpodAdapter):
            await self._adapter.send_cancel(self._created)  # Its `cancel` holds back a late one, unless the two race.
        elif record := await self._adapter.cancel(self._created):
            return self._reading(record)
        return {"taken": True}

    async def _file(self, step: Step) -> Reading:
        if (file := self.files.get(step.given["path"])) is None:
            raise Unreadable("The output has no file at this path.")
        copy = await self._copier.copy(file)
        if copy is None or (copy.link and copy.is_settled):
            return {"is_file": False}
        if copy.asset is None:
            return {"outcome": copy.trouble, "problem": copy.detail, "may_pass": not copy.is_settled}
        asset = copy.asset
        step.measured = {"name": asset.name, "size": asset.size, "sha256": asset.sha256, "key": asset.key}
        return {"content_type": asset.content_type}

    def _names(self, record: Record) -> Reading:
        return {
            "echoes_webhook_url": bool(record.webhook_url) or None,
            "echoes_reference": record.reference == self._recording.reference or None,
        }

    def _reading(self, record: Record, *, may_end: bool = True) -> Reading:
        adapter, seen = self._adapter, record.observation
        output = parse_leniently(seen.output, adapter.limits.json_depth_max) if seen.output else None
        found = adapter.files(self._recording.model, output) if seen.output else []
        files = {json_path(file.path): file for file in found if file.kind != "left"}
        if may_end and self.end is None and is_end(seen.state) and not seen.partial:
            self.end, self.files = record, files
        live = adapter.parse_live(record.payload)
        logs = (live.logs or "").strip()
        return {
            "id": seen.provider_job_id,
            "status": seen.status,
            "state": seen.state or "unknown",
            "needs_a_read": seen.partial or None,
            "output_removed": seen.output_removed or None,
            "progress": live.progress,
            "last_log_line": logs[-1000:].splitlines()[-1] if logs else None,
            "error": seen.error,
            "usage": seen.metrics,
            "cost": seen.cost,
            "output": seen.output and INLINE_FILE.sub(lambda file: f"({len(file[0])} characters)", seen.output),
            "files": list(files),
            "links_left": [file.text for file in found if file.kind == "left"],
            **self._names(record),
        }
