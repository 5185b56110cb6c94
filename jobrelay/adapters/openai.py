"""OpenAI's batches and background responses. Its webhooks are per project, and name only an id."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, cast
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from jobrelay.adapters import payloads, standard_webhooks
from jobrelay.adapters.base import Adapter
from jobrelay.adapters.inline import is_base64_file
from jobrelay.adapters.multipart import multipart
from jobrelay.adapters.outputs import OutputFile, values_in
from jobrelay.adapters.payloads import NULL
from jobrelay.adapters.types import (
    AboutNoJob,
    InputFile,
    Listing,
    NotNow,
    Order,
    ProviderJob,
    Record,
    Rejected,
    Traits,
    Unreadable,
)
from jobrelay.net.http import CallFailed, NotSent
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.states import State, is_end
from jobrelay.schemas.text import JsonText, parse_exactly
from jobrelay.settings import Settings
from jobrelay.settings.providers import OpenAISettings

BATCH = "batch"
STATES: dict[str, State] = {
    "validating": "queued",
    "queued": "queued",
    "in_progress": "running",
    "finalizing": "running",
    "cancelling": "running",
    "completed": "completed",
    "failed": "failed",
    "expired": "failed",
    "incomplete": "failed",
    "cancelled": "canceled",
}
REFERENCE = "jobrelay"  # Our key in a job's metadata.
METADATA_PAIRS_MAX = 16
# Such as file-…, resp_…, cntr_…, conv_… and msg_…. A short id is only a counter, and is not unique.
RESOURCE_ID = r"(?:file-|[a-z]{2,8}_)[A-Za-z0-9_-]{16,200}"
RESOURCES_MAX = 1000

_BATCH_INPUTS = ("requests", "input_file", "input_file_id")
_BATCH_FILES = ("output_file_id", "error_file_id")


class _Object(Struct, gc=False):
    """A batch, a response or a webhook's event."""

    id: str
    object: Any = None
    type: Any = None
    data: Any = None
    status: Any = None
    model: Any = None
    created_at: Any = None
    metadata: Any = None
    output: Raw = NULL
    usage: Raw = NULL
    error: Any = None
    errors: Any = None
    incomplete_details: Any = None
    output_file_id: Any = None
    error_file_id: Any = None
    request_counts: Any = None
    conversation: Any = None
    tools: Raw = NULL


class _Annotation(Struct, gc=False):
    container_id: Any = None
    file_id: Any = None


class _Content(Struct, gc=False):
    annotations: list[_Annotation] | None = None


class _Item(Struct, gc=False):
    """The parts of an output item that hold ids."""

    id: Any = None
    container_id: Any = None
    content: list[_Content] | str | None = None


class _Page(Struct):
    data: list[Raw]
    has_more: Any = False


_decode = msgspec.json.Decoder(_Object).decode


class OpenAIAdapter(Adapter):
    title = "OpenAI"
    traits = Traits(
        base_url="https://api.openai.com/v1",
        deadline_seconds=2 * 86_400,  # A batch has a day, and then takes a while to write its files.
        webhooks="per_account",
        webhooks_are_hints=True,
        limits_per_model=True,
        list_is_complete=True,
        resource_id=RESOURCE_ID,
        keeps_seconds=600,  # A project that retains no data keeps a response only this long.
        billed_ends=("completed", "failed", "canceled"),
    )

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        account = cast(OpenAISettings, self.account)
        scope = {"OpenAI-Organization": account.organization, "OpenAI-Project": account.project}
        self.key_headers |= {header: value for header, value in scope.items() if value}
        self._verifier = standard_webhooks.Verifier(name, settings)

    def check_input(self, model: str, job_input: JsonText) -> None:
        _body(model, job_input, "")

    def takes_file_bytes(self, model: str) -> bool:
        return model == BATCH

    async def create(self, order: Order) -> Record:
        body = _body(order.model, order.input, order.reference)
        if order.model != BATCH:
            record = self.record(await self.call("POST", "/responses", msgspec.json.encode(body)))
            return replace(record, observation=replace(record.observation, handle=_include_query(body)))
        uploaded: tuple[str, ...] = ()
        if "input_file_id" not in body:
            body["input_file_id"] = await self._upload(_input_file(body, order))
            uploaded = _resources([body["input_file_id"]])
        record = self.record(await self.call("POST", "/batches", msgspec.json.encode(body)))
        seen = record.observation
        return replace(record, observation=replace(seen, resources=uploaded + seen.resources))

    async def _upload(self, file: InputFile) -> str:
        """An upload costs nothing and starts nothing, so one whose outcome is unknown may be made again."""
        try:
            reply = await self.call("POST", "/files", *multipart({"purpose": "batch", "file": file}))
            return self.decoded(reply, _Object, "a file").id
        except (Rejected, NotNow):
            raise
        except CallFailed as error:
            raise NotSent(f"The batch's input file was not uploaded: {error}") from None

    async def read(self, job: ProviderJob) -> Record:
        return self.record(await self.call("GET", _path_of(job) + await _query_of(job)), job)

    async def cancel(self, job: ProviderJob) -> Record | None:
        record = self.record(await self.call("POST", f"{_path_of(job)}/cancel"), job)
        return None if await _query_of(job) else record  # A cancel's reply lacks what `include` asks for.

    def where_to_find(self, model: str, job_input: JsonText | None) -> str | None:
        return "/batches" if model == BATCH else None

    async def find(self, where: str, after: datetime, before: datetime, cursor: str | None) -> Listing:
        reply = await self.call("GET", f"{where}?{urlencode({'limit': 100, **({'after': cursor} if cursor else {})})}")
        page = self.decoded(reply, _Page, "a list of batches")
        records = payloads.listed(page.data, self.parse)
        times = [record.created_at for record in records if record.created_at]
        # The list has no filter, and its order is not documented. Stop early only if this page is newest first.
        is_past = bool(times) and times[-1] < min(after, times[0]) and times == sorted(times, reverse=True)
        goes_on = page.has_more and records and not is_past
        return Listing(records, records[-1].observation.provider_job_id if goes_on else None)

    async def check_key(self) -> bool:
        await self.call("GET", "/batches?limit=1")
        return True

    def refuses_account(self, status: int, detail: str) -> bool:
        return status == 400 and "(billing_hard_limit_reached)" in detail

    def parse(self, payload: bytes) -> Record:
        found, payload = payloads.decoded(payload, _decode, "a batch, a response or an event")
        if found.object == "event" or (found.status is None and found.type):
            return Record(_event(found), payload)
        status = payloads.label(found.status)
        if status is None:
            raise Unreadable("It has no status.")
        state, is_batch = STATES.get(status), found.id.startswith("batch")
        seen = Observation(
            provider_job_id=payloads.checked_id(found.id),
            status=status,
            state=state,
            model=BATCH if is_batch else payloads.label(found.model, 255),
            output=(_batch_output(found) if is_batch else _response_output(found)) if is_end(state) else None,
            error=_error_text(found),
            metrics=payloads.metrics_text(found.usage) if is_end(state) else None,
            resources=_resources(_made_by(found)),
        )
        reference = payloads.label(found.metadata.get(REFERENCE)) if isinstance(found.metadata, dict) else None
        return Record(seen, payload, created_at=payloads.moment(found.created_at), reference=reference or "")

    def redact(self, payload: bytes) -> bytes:
        return payloads.without_fields(payload, "instructions", "prompt", "tools")

    def files(self, model: str, output: Any) -> list[OutputFile]:
        """Only these places hold files. Any other URL is the model's own text, or a page that it cites."""
        if isinstance(output, dict):
            ids = {name: output[name] for name in _BATCH_FILES if isinstance(output.get(name), str)}
            return [self._at_api((name,), "files", file_id) for name, file_id in ids.items()]
        files = []
        for path, item in values_in(output):
            if not isinstance(item, dict):
                continue
            if item.get("type") == "image_generation_call" and is_base64_file(str(item.get("result"))):
                files.append(OutputFile((*path, "result"), "base64", item["result"]))
            elif item.get("type") == "container_file_citation":
                segments = ("containers", str(item.get("container_id")), "files", str(item.get("file_id")))
                cited = self._at_api((*path, "file_id"), *segments)
                files.append(replace(cited, name=payloads.label(item.get("filename"), 255), is_incidental=True))
        return files

    def _at_api(self, path: tuple[str | int, ...], *segments: str) -> OutputFile:
        return OutputFile(path, "api", f"{self.base_url}/{'/'.join(quote(it, safe='') for it in segments)}/content")

    async def verify(self, headers: Mapping[bytes, bytes], body: bytes, *, has_token: bool = False) -> None:
        await self._verifier.verify(headers, body)


def _body(model: str, job_input: JsonText, reference: str) -> dict[str, Any]:
    body: dict[str, Any] = parse_exactly(job_input)
    metadata = body.get("metadata") or {}
    if not isinstance(metadata, dict) or len(metadata) >= METADATA_PAIRS_MAX:
        raise _invalid(f"`metadata` is an object of at most {METADATA_PAIRS_MAX - 1} pairs, as jobrelay adds one.")
    body["metadata"] = metadata | {REFERENCE: reference}
    if model != BATCH:
        if body.get("stream"):
            raise _invalid("A job is a background response, so `stream` must be left out.")
        return {"store": True, **body, "model": model, "background": True}
    if sum(name in body for name in _BATCH_INPUTS) != 1 or not isinstance(body.get("endpoint"), str):
        raise _invalid(f"A batch needs `endpoint`, and one of: {', '.join(_BATCH_INPUTS)}.")
    rows = body.get("requests", [{}])
    if not (rows and isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise _invalid("`requests` is a list of objects, each with `custom_id` and `body`.")
    return {"completion_window": "24h", **body}


def _input_file(body: dict[str, Any], order: Order) -> InputFile:
    """Takes the rows or the file out of the body. OpenAI wants the name to end in .jsonl."""
    if "input_file" in body:
        if file := order.files.get(str(body.pop("input_file"))):
            return replace(file, name="batch.jsonl")
        raise _invalid('`input_file` is {"$asset": "ast_..."}.')
    rows = [{"method": "POST", "url": body["endpoint"], **row} for row in body.pop("requests")]
    return InputFile.holding("batch.jsonl", "application/jsonl", msgspec.json.Encoder().encode_lines(rows))


def _invalid(detail: str) -> Refusal:
    return Refusal(400, "invalid_request", detail)


def _path_of(job: ProviderJob) -> str:
    return f"/{'batches' if job.id.startswith('batch') else 'responses'}/{quote(job.id, safe='')}"


def _include_query(body: dict[str, Any]) -> str:
    """A read shows only what it asks for again. It would be refused for asking for encrypted reasoning."""
    names = body["include"] if isinstance(body.get("include"), list) else []
    query = urlencode([("include[]", name) for name in names if name != "reasoning.encrypted_content"])
    return query and f"?{query}"


async def _query_of(job: ProviderJob) -> str:
    """The create's reply leaves the query as the job's handle. Where that reply was lost, the input tells it."""
    if job.handle is not None or job.load_input is None or job.model == BATCH:
        return job.handle or ""
    return _include_query(parse_exactly(await job.load_input() or "{}"))


def _event(event: _Object) -> Observation:
    subject, _, status = (payloads.label(event.type) or "").partition(".")
    if subject not in ("batch", "response"):
        raise AboutNoJob(f"It is an event of the type {subject}.{status}.")
    provider_job_id = payloads.checked_id(event.data.get("id") if isinstance(event.data, dict) else None)
    return Observation(provider_job_id, status, STATES.get(status), BATCH if subject == "batch" else None, partial=True)


def _batch_output(batch: _Object) -> JsonText | None:
    """An expired or canceled batch has files too, for the rows that were billed."""
    if not (batch.output_file_id or batch.error_file_id):
        return None
    return msgspec.json.encode({name: getattr(batch, name) for name in (*_BATCH_FILES, "request_counts")}).decode()


def _response_output(response: _Object) -> JsonText | None:
    output = payloads.output_text(response.output)
    return output if output and output.startswith("[") and output != "[]" else None


def _made_by(found: _Object) -> Iterator[object]:
    """Leave out what the job only read, such as a cited file, or a container that its request named."""
    yield from (found.output_file_id, found.error_file_id)
    # No job can make a conversation. But each adds its input and output to it, so it becomes the first user's.
    yield found.conversation.get("id") if isinstance(found.conversation, dict) else found.conversation
    try:
        items = msgspec.json.decode(found.output, type=list[Raw] | None) or []
    except msgspec.ValidationError:
        return
    tools = bytes(found.tools).decode(errors="replace")
    for text in items:
        with suppress(ValueError, RecursionError):
            item = msgspec.json.decode(text, type=_Item)
            yield item.id
            cited = [it for part in item.content or () if isinstance(part, _Content) for it in part.annotations or ()]
            for container_id, file_id in [(item.container_id, None), *((it.container_id, it.file_id) for it in cited)]:
                if container_id and f'"{container_id}"' not in tools:
                    yield from (container_id, file_id)


def _resources(ids: Iterable[object]) -> tuple[str, ...]:
    unique = dict.fromkeys(it for it in ids if isinstance(it, str) and re.fullmatch(RESOURCE_ID, it))
    return tuple(unique)[:RESOURCES_MAX]


def _error_text(found: _Object) -> str | None:
    if found.status == "expired":
        return "The batch expired before all of its rows had run."
    if found.status == "incomplete":
        return f"The response is incomplete: {payloads.message(found.incomplete_details)}"
    problem = found.error or found.errors
    return payloads.message(problem.get("message") or problem.get("data") if isinstance(problem, dict) else problem)
