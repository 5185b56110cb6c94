"""The fake's jobs, and the models that run them. Requests are checked and jobs rendered by the server's own code."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from jobrelay.client.fake.files import URL, File, Files
from jobrelay.schemas import inputs
from jobrelay.schemas.bills import ZERO, Billing
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import new_id
from jobrelay.schemas.records import AssetRow, JobError, JobRecord, JobRow, Task
from jobrelay.schemas.render import asset_path, render_job
from jobrelay.schemas.states import EndState, ErrorCode, TaskKind
from jobrelay.schemas.views import Job

CURRENCY = "USD"
ONE_PIXEL_PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGNoaGgAAAMEAYFL09IQAAAAAElFTkSuQmCC"
)


class ModelError(Exception):
    """As a model's output, or raised by its function, it fails the job as `provider_failed`."""


class Sent(NamedTuple):
    """A create that a provider would have billed. Each file in `input` is a link, as a provider gets it."""

    job_id: str
    provider: str
    model: str
    input: dict[str, Any]


class Model(NamedTuple):
    output: Any = (ONE_PIXEL_PNG,)
    price: Decimal | None = None
    hold: bool = False


@dataclass(eq=False)
class FakeJob:
    row: JobRow
    input: str
    model: Model
    sent: Sent | None = None
    assets: list[AssetRow] = field(default_factory=list)
    text: str = ""
    logs: str = ""
    progress: float | None = None

    @property
    def record(self) -> JobRecord:
        row = self.row
        kind: TaskKind = "poll" if self.sent else "after" if row.after or row.after_all else "submit"
        task = Task(job_id=row.job_id, kind=kind, provider=row.provider, due_at=row.created_at)
        return JobRecord(row, tasks=(task,), assets=tuple(self.assets))


class Jobs:
    def __init__(self, files: Files) -> None:
        self.all: dict[str, FakeJob] = {}
        self.open: dict[str, FakeJob] = {}
        self.sent: list[Sent] = []
        self._files = files

    def add(self, job: FakeJob) -> None:
        row = job.row
        self.all[row.job_id] = self.open[row.job_id] = job
        if row.deadline_seconds:
            row.deadline_at = row.created_at + timedelta(seconds=row.deadline_seconds)

    def get(self, job_id: str) -> FakeJob:
        if job_id not in self.all:
            raise Refusal(404, "job_not_found", f"There is no job {job_id}.")
        return self.all[job_id]

    def view(self, job: FakeJob, *, links: bool = False) -> Job:
        text = msgspec.json.encode(render_job(job.record, URL)).decode()
        for asset in job.assets if links else ():
            text = text.replace(f'"{URL}{asset_path(asset.asset_id)}"', f'"{self._files.ready_link(asset)}"')
        return msgspec.json.decode(text, type=Job)

    def send(self, job: FakeJob, earlier: list[FakeJob]) -> None:
        row, job_input = job.row, job.input
        try:
            if earlier:
                records = [it.record for it in earlier]
                job_input = inputs.with_earlier_results(job_input, records, as_list=row.after is None)
            links = {it: self._files.ready_link(self._files.get(it)) for it in inputs.referenced_assets(job_input)}
        except Refusal as refusal:
            code: ErrorCode = "earlier_job_failed" if refusal.code == "earlier_job_failed" else "provider_rejected"
            self.end(job, "failed", JobError(code, str(refusal)))
            return
        row.state, row.provider_job_id = "running", new_id("fake")
        job.sent = Sent(row.job_id, row.provider, row.model, msgspec.json.decode(inputs.with_links(job_input, links)))
        self.sent.append(job.sent)
        if not job.model.hold:
            self.finish(job, job.model.output)

    def finish(self, job: FakeJob, output: Any) -> None:
        assert job.sent
        try:
            output = output(job.sent.input) if callable(output) else output
        except ModelError as error:
            output = error
        if isinstance(output, ModelError):
            self.end(job, "failed", JobError("provider_failed", str(output)))
            return
        job.row.output = msgspec.json.encode(self._stored(job, output)).decode()
        tokens = output if isinstance(output, list | tuple) else [output]
        if all(isinstance(token, str) for token in tokens):
            job.text += "".join(tokens)[len(job.text) :]
        self.end(job, "completed")

    def _stored(self, job: FakeJob, value: Any) -> Any:
        if isinstance(value, bytes | File):
            file = File(value) if isinstance(value, bytes) else value
            job.assets.append(self._files.add(file, job.row.job_id, len(job.assets)))
            return asset_path(job.assets[-1].asset_id)
        if isinstance(value, Mapping):
            return {name: self._stored(job, item) for name, item in value.items()}
        return [self._stored(job, item) for item in value] if isinstance(value, list | tuple) else value

    def end(self, job: FakeJob, state: EndState, error: JobError | None = None) -> None:
        """As with a price `per_job`, only a completed job costs anything."""
        row = self.open.pop(job.row.job_id).row
        row.state, row.error, row.finished_at = state, error, datetime.now(UTC)
        if row.billing or not job.sent:
            cost = (job.model.price or ZERO) if state == "completed" else ZERO
            row.billing = replace(row.billing or Billing(CURRENCY), cost=cost, held=cost)

    def cancel(self, job: FakeJob) -> None:
        if not job.row.finished_at:
            job.row.cancel_requested = True
            self.end(job, "canceled")

    def erase(self, job: FakeJob) -> None:
        self.cancel(job)
        row, job.assets, job.text = job.row, [], ""
        row.metadata, row.output, row.erased_at = "{}", None, datetime.now(UTC)
        row.error = row.error and JobError(row.error.code, "")
