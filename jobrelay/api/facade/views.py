"""Jobs in the shape of Replicate's predictions, for the facade's answers and webhooks alike."""

import re
import time
from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from jobrelay.adapters.replicate import TRAININGS
from jobrelay.adapters.types import Live
from jobrelay.ledger.database import Database
from jobrelay.ledger.facade import Beginning, beginnings
from jobrelay.net.links import FOR_GOOD, LinkSigner
from jobrelay.net.tokens import StreamTokens
from jobrelay.runtime.batching import CALLER_GAP_SECONDS, Batcher, Pacer
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.events import INLINE_BYTES_MAX
from jobrelay.schemas.identity import UNKNOWN_MODEL
from jobrelay.schemas.inputs import referenced_assets, with_links
from jobrelay.schemas.records import AssetRow, JobRecord, JobRow
from jobrelay.schemas.render import relinked
from jobrelay.schemas.text import JsonText
from jobrelay.settings import Settings
from jobrelay.storage.base import Store
from jobrelay.workers.live import whole_output

ROOT = "/replicate/v1"
VERSION_PATTERN = "[0-9a-f]{64}"
INPUTS_PER_QUERY_MAX = 64

Prediction = dict[str, Any]

_ENDS = {"completed": "succeeded", "failed": "failed", "canceled": "canceled"}
_NAME = re.compile(
    rf"(?:{TRAININGS})?(?:deployments/(?P<deployment>.+)|(?P<model>.*?):?(?P<version>{VERSION_PATTERN})?)"
    r"(?:\?destination=(?P<destination>.+))?"
)
_PROVIDER_SAID = re.compile(r".+? answered (\d{3}): (.+)", re.DOTALL)


def prediction_id(row: JobRow) -> str:
    """An application knows an adopted job by the provider's id."""
    return row.provider_job_id if row.key_kind == "adopted" and row.provider_job_id else row.job_id


def error_text(row: JobRow) -> str | None:
    if row.error is None:
        return None
    code, message = row.error.code, row.error.message
    # Applications match the provider's own words, so those stay as they are.
    return message if message and code == "provider_failed" else f"{code}: {message}".removesuffix(": ")


def rejection_of(row: JobRow) -> Refusal | None:
    """The error with which Replicate would have answered the create, if the provider refused this job."""
    if row.error is None or row.error.code != "provider_rejected":
        return None
    status, detail = said.groups() if (said := _PROVIDER_SAID.fullmatch(row.error.message)) else ("", row.error.message)
    return Refusal(404 if status == "404" else 422, row.error.code, detail, job_id=row.job_id)


class Predictions:
    def __init__(self, settings: Settings, database: Database, store: Store) -> None:
        self._database = database
        self._store = store
        self._api_url = settings.api_url
        self._link_seconds = settings.facade.link_seconds
        self._signer = LinkSigner(*settings.secret_keys)
        self.stream_tokens = StreamTokens(*settings.secret_keys)
        self.base_url = settings.api_url + ROOT
        pacer = Pacer(gap_seconds_max=CALLER_GAP_SECONDS)
        self._beginnings = Batcher[str, Beginning](self._load_together, INPUTS_PER_QUERY_MAX, pacer)

    def file_url(self, asset_id: str) -> str:
        return f"{self.base_url}/files/{asset_id}"

    def link(self, asset: AssetRow) -> str:
        expires_at = int(time.time()) + 1 + self._link_seconds if self._link_seconds else FOR_GOOD
        return self._api_url + self._signer.path(asset, expires_at)

    def for_key(self, view: Prediction, key_id: str) -> Prediction:
        """Tie the stream's URL to the key that it is given to, so that revoking the key closes the stream."""
        streams, _, token = view["urls"]["stream"].rpartition("/")
        view["urls"]["stream"] = f"{streams}/{self.stream_tokens.make(token.partition('.')[0], key_id)}"
        return view

    def starting(self, job: JobRecord, job_input: JsonText) -> Prediction:
        """Render a new job without any I/O, so that a recorded create can always be answered."""
        return self._begun(job.row, job_input)

    async def so_far(self, job: JobRecord, shown: Live, known_as: str | None = None) -> Prediction:
        """Render the job as still open, even if it has ended."""
        return self._running(job, await self._beginnings.submit(job.row.job_id), shown, known_as)

    async def ended(self, job: JobRecord, known_as: str | None = None) -> Prediction:
        view = self._running(job, await self._beginnings.submit(job.row.job_id), Live(), known_as)
        return view | self._end(job, await whole_output(self._store, job))

    async def listed(self, jobs: Sequence[JobRecord]) -> list[Prediction]:
        """Render jobs with one query. Partial output and large inputs and outputs are left out, as they need more."""
        begun = await beginnings(self._database, [job.row.job_id for job in jobs], INLINE_BYTES_MAX)
        return [
            self._running(job, begun[job.row.job_id], Live(), None)
            | (self._end(job, job.row.output) if job.row.finished_at else {})
            for job in jobs
        ]

    async def _load_together(self, job_ids: list[str]) -> list[Beginning]:
        found = await beginnings(self._database, job_ids, None)
        return [found[job_id] for job_id in job_ids]

    def _begun(self, row: JobRow, job_input: JsonText | None, known_as: str | None = None) -> Prediction:
        name, known_as = row.route or row.model, known_as or prediction_id(row)
        named = parts.groupdict() if (parts := _NAME.fullmatch(name)) else {}
        url = f"{self.base_url}/{'trainings' if name.startswith(TRAININGS) else 'predictions'}/{known_as}"
        if job_input and (asset_ids := referenced_assets(job_input)):
            job_input = with_links(job_input, {asset_id: self.file_url(asset_id) for asset_id in asset_ids})
        optional = {
            "deployment": named.get("deployment"),
            "deadline": row.deadline_seconds and row.deadline_at,
            "webhook": row.webhook and row.callback_url,
            "webhook_events_filter": row.webhook and row.webhook.events,
        }
        return {
            "id": known_as,
            "model": named.get("model") or named.get("deployment") or UNKNOWN_MODEL,
            "version": named.get("version") or "hidden",
            **({"destination": named.get("destination")} if name.startswith(TRAININGS) else {}),
            "status": "starting",
            "input": Raw(job_input or "null"),
            "output": None,
            "logs": "",
            "error": None,
            "source": "api",
            "data_removed": row.erased_at is not None,
            "created_at": row.created_at,
            "started_at": None,
            "completed_at": None,
            "urls": {
                "get": url,
                "cancel": f"{url}/cancel",
                "stream": f"{self.base_url}/streams/{self.stream_tokens.make(row.job_id)}",
            },
            **{key: value for key, value in optional.items() if value},
        }

    def _running(self, job: JobRecord, begun: Beginning, shown: Live, known_as: str | None) -> Prediction:
        view = self._begun(job.row, begun.input, known_as)
        if begun.started_at or job.row.latch or shown.output:
            view |= {"status": "processing", "started_at": begun.started_at or job.sent_at}
        return view | {"output": Raw(shown.output or "null"), "logs": shown.logs or ""}

    def _end(self, job: JobRecord, output: JsonText | None) -> Prediction:
        row, links = job.row, {asset.asset_id: self.link(asset) for asset in job.assets}
        if output and links:
            output = relinked(output, links)
        return {
            "status": _ENDS[row.state],
            "output": Raw(output or "null"),
            "error": error_text(row),
            # Replicate's format has no other place to say what was not kept.
            "logs": (row.logs or "")
            + "".join(f"Not kept, at {file.path}: {file.message}\n" for file in row.files_lost or ())
            + "".join(f"Left uncopied: {link}\n" for link in row.links_left or ()),
            "completed_at": row.finished_at,
            "metrics": Raw((row.latch and row.latch.metrics) or "{}"),
        }
