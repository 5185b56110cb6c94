"""fal's queue. A status call says that a request is over, and only a second call says how it went."""

import base64
import math
import re
import time
from collections.abc import Mapping
from contextlib import aclosing, suppress
from datetime import datetime
from functools import partial
from typing import Any, cast
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from jobrelay.adapters import payloads, signatures
from jobrelay.adapters.base import Adapter
from jobrelay.adapters.fal_storage import FILE_HOSTS, FalStorage
from jobrelay.adapters.payloads import NULL
from jobrelay.adapters.types import (
    InputFile,
    Listing,
    Live,
    NoSuchJob,
    Order,
    ProviderJob,
    Record,
    Rejected,
    Traits,
    Unreadable,
)
from jobrelay.net.hosts import host_of
from jobrelay.net.http import CallFailed, Reply, same_origin
from jobrelay.schemas.errors import Refusal, SettingsError
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.states import State
from jobrelay.schemas.text import JsonText
from jobrelay.settings import Settings
from jobrelay.settings.prices import INPUT
from jobrelay.settings.providers import FalSettings

STATES: dict[str, State] = {"IN_QUEUE": "queued", "IN_PROGRESS": "running"}
HISTORY_URL = "https://api.fal.ai/v1/models/requests/by-endpoint"
STORAGE_URL = "https://rest.fal.ai/storage/auth/token"
UPLOAD_BYTES_MAX = 100 * 1024 * 1024
CLIENT_CANCELED = 499

_MODEL = re.compile(r"\w[\w.-]*(/\w[\w.-]*)+", re.ASCII)
_ACCOUNT_STOPPED = re.compile(r"locked|balance|credit|spending|billing|top.?up", re.IGNORECASE)


class _Request(Struct, gc=False):
    """A webhook, a status reply, or the last status reply with the result call's answer added."""

    request_id: str
    status: str
    payload: Raw = NULL
    error: Any = None
    error_type: Any = None
    logs: Any = None
    metrics: Raw = NULL
    result_status: Any = None
    status_url: Any = None
    response_url: Any = None
    cancel_url: Any = None


class _Urls(Struct, array_like=True):
    status: str
    result: str
    cancel: str


class _Listed(Struct):
    request_id: str
    sent_at: Any = None
    json_input: Raw = NULL


class _History(Struct):
    items: list[Raw]
    next_cursor: Any = None


_decode = msgspec.json.Decoder(_Request).decode


class FalAdapter(Adapter):
    title = "fal"
    traits = Traits(
        base_url="https://queue.fal.run",
        asset_hosts=FILE_HOSTS,
        creates_per_second=20,
        reads_per_second=50,  # This reads 10,000 open jobs within the time that a result lasts.
        reads_under_model=True,
        has_live=True,
        keeps_seconds=360,
        run_seconds=("inference_time", 1),
        billed_ends=("completed",),
    )

    def __init__(self, name: str, settings: Settings) -> None:
        account = cast(FalSettings, settings.providers[name])
        # Use fal's other hosts only with fal's own queue, so that a key for another `base_url` is not sent there.
        self._history_url = account.history_url or (HISTORY_URL if account.base_url is None else None)
        storage_url = account.storage_url or (STORAGE_URL if account.base_url is None else None)
        self.api_hosts = tuple(host_of(url) for url in (self._history_url, storage_url) if url)
        super().__init__(name, settings)
        if storage_url:
            self.traits = replace(self.traits, upload_bytes_max=UPLOAD_BYTES_MAX)
            self._storage = FalStorage(self, storage_url)
            self.downloads.unlock = self._storage.unlock
        # Only a result call shows what was billed, and it is worth making after a webhook only if a price needs it.
        self._is_metered = any(
            price.per_second or any(not path.startswith(INPUT) for path in price.per_unit)
            for price in account.prices.values()
        )
        self.key_headers = {"Authorization": f"Key {self.api_key}"}
        self._user_id = account.user_id
        if (account.adopt_into or account.forward_url) and account.user_id is None:
            raise SettingsError(
                f"providers.{name}.user_id is missing. All of fal's customers share its signing keys, "
                "so only the user id shows that a webhook at the bare URL is this account's."
            )
        self._keys = signatures.published_keys(self.client, account.keys_url)

    def check_model(self, model: str) -> None:
        if not _MODEL.fullmatch(model):
            raise Refusal(400, "invalid_model", "A fal model is owner/app or owner/app/path, as in fal-ai/flux/dev.")

    async def upload(self, file: InputFile) -> str:
        return await self._storage.upload(file)

    async def create(self, order: Order) -> Record:
        query = f"?{urlencode({'fal_webhook': order.webhook_url})}" if order.webhook_url else ""
        record = self.record(await self.call("POST", f"/{order.model}{query}", order.input.encode()))
        request = _decode(record.payload)
        returned = [request.status_url, request.response_url, request.cancel_url]
        if not all(isinstance(url, str) and same_origin(url, self.base_url) for url in returned):
            return record
        handle = msgspec.json.encode(returned).decode()
        return replace(record, observation=replace(record.observation, handle=handle))

    def _urls(self, job: ProviderJob) -> _Urls:
        """Use the URLs that the create returned, if they are still at `base_url`, and otherwise build them.

        Only a create takes the model's whole path. The other calls take just the app's.
        """
        if job.handle and same_origin((urls := msgspec.json.decode(job.handle, type=_Urls)).status, self.base_url):
            return urls
        if not _MODEL.fullmatch(job.model):
            raise Rejected("fal reads a request only under its model, which is not known.")
        segments = job.model.split("/")
        app = "/".join(segments[: 3 if segments[0] in ("workflows", "comfy") else 2])
        result = f"/{app}/requests/{quote(job.id, safe='')}"
        return _Urls(f"{result}/status", result, f"{result}/cancel")

    async def read(self, job: ProviderJob) -> Record:
        urls = self._urls(job)
        record = self.record(await self.call("GET", urls.status), job)
        if record.observation.status != "COMPLETED":
            return record
        reply = await self.exchange("GET", urls.result)
        if not (_decode(record.payload).error or _is_outcome(reply)):
            raise self.failure(reply)
        fields: dict[str, object] = {
            **msgspec.json.decode(record.payload, type=dict[str, Raw]),
            "result_status": reply.status,
            "payload": _as_json(reply),
            "metrics": _usage(_decode(record.payload), reply),
        }
        record = self.record(msgspec.json.encode(fields))
        if record.observation.state == "failed" and self.keeps_logs:
            with suppress(CallFailed):
                record = self.record(
                    payloads.with_field_of(await self._status_with_logs(job), "logs", record.payload), job
                )
        return record

    async def _status_with_logs(self, job: ProviderJob) -> bytes:
        url = self._urls(job).status
        return self.record(await self.call("GET", f"{url}{'&' if '?' in url else '?'}logs=1"), job).payload

    async def cancel(self, job: ProviderJob) -> None:
        await self.call("PUT", self._urls(job).cancel)

    def where_to_find(self, model: str, job_input: JsonText | None) -> str | None:
        return model if self._history_url else None

    async def find(self, where: str, after: datetime, before: datetime, cursor: str | None) -> Listing:
        query = {"endpoint_id": where, "start": after.isoformat(), "end": before.isoformat(), "expand": "payloads"}
        reply = await self.call(
            "GET", f"{self._history_url}?{urlencode(query | ({'cursor': cursor} if cursor else {}))}"
        )
        page = self.decoded(reply, _History, "a list of requests")
        return Listing(
            payloads.listed(page.items, _listed), page.next_cursor if isinstance(page.next_cursor, str) else None
        )

    async def live(self, job: ProviderJob) -> Live:
        status = await self._status_with_logs(job)
        return replace(self.parse_live(status), has_ended=_decode(status).status == "COMPLETED")

    def status_stream(self, job: ProviderJob, shown: Live) -> str:
        url = self._urls(job).status.partition("?")[0]
        return f"{self.base_url if url.startswith('/') else ''}{url}/stream"

    async def follow_to_end(self, stream_url: str) -> None:
        # fal closes the stream after its COMPLETED event.
        async with aclosing(self.api.events(stream_url, key_headers=self.key_headers)) as events:
            async for _ in events:
                pass

    async def check_key(self) -> bool:
        with suppress(NoSuchJob):
            await self.call("GET", "/fal-ai/flux/requests/00000000-0000-0000-0000-000000000000/status")
        return True

    def refuses_account(self, status: int, detail: str) -> bool:
        # A 403 is also the answer for one forbidden model.
        return status == 403 and bool(_ACCOUNT_STOPPED.search(detail))

    def parse(self, payload: bytes) -> Record:
        request, payload = payloads.decoded(payload, _decode, "a request of fal's")
        seen = Observation(payloads.checked_id(request.request_id), payloads.label(request.status) or "")
        if request.status in ("OK", "ERROR", "COMPLETED"):
            seen = _ended(seen, request)
            # A webhook has neither logs nor usage.
            if request.status != "COMPLETED" and (self.keeps_logs if seen.state == "failed" else self._is_metered):
                seen = replace(seen, lacks_details=True)
            return self.with_last_logs(Record(seen, payload))
        return Record(replace(seen, state=STATES.get(request.status)), payload)

    def parse_live(self, payload: bytes) -> Live:
        lines = _decode(payload).logs
        if not isinstance(lines, list):
            return Live()
        return Live(
            logs="".join(f"{line['message']}\n" for line in lines if isinstance(line, dict) and "message" in line)
        )

    async def verify(self, headers: Mapping[bytes, bytes], body: bytes, *, has_token: bool = False) -> None:
        request_id, user_id, signature = (
            signatures.required(headers, f"X-Fal-Webhook-{name}") for name in ("Request-Id", "User-Id", "Signature")
        )
        age_seconds_max = self.limits.signature_age_seconds_max
        timestamp = signatures.fresh_timestamp(headers, "X-Fal-Webhook-Timestamp", time.time(), age_seconds_max)
        message = signatures.fal_message(request_id, user_id, timestamp, body)
        offered = signatures.signature_bytes(signature, "hex")
        await self._keys.check(lambda keys: signatures.is_signed_ed25519(keys, offered, message))
        if not (has_token if self._user_id is None else user_id == self._user_id.encode()):
            detail = f"fal signs for all its customers, and this webhook does not match providers.{self.name}.user_id."
            raise Refusal(401, "account_mismatch", detail)

    async def prepare_to_verify(self) -> None:
        await self._keys.refresh()


def _is_outcome(reply: Reply) -> bool:
    """Whether the result call replayed the model's own answer, rather than failing itself."""
    if reply.status == 400:
        return b"still in progress" not in reply.body
    return reply.status < 300 or (400 < reply.status < 500 and reply.status not in (401, 402, 403, 405, 408, 429))


def _as_json(reply: Reply) -> Raw | str | None:
    """A result that is not JSON is the output file itself."""
    with suppress(Unreadable):
        return Raw(payloads.decoded(reply.body, msgspec.json.Decoder(Raw).decode, "JSON")[1])
    if reply.status >= 300 or not reply.body:
        return None
    declared = re.match(r"[a-z]+/[a-z0-9.+-]+", reply.headers.get("content-type", ""))
    return f"data:{declared[0] if declared else ''};base64,{base64.b64encode(reply.body).decode()}"


def _usage(status: _Request, result: Reply) -> dict[str, object]:
    metrics = payloads.value_of(status.metrics)
    usage = metrics if isinstance(metrics, dict) else {}
    with suppress(KeyError, ValueError):
        if 0 <= (units := float(result.headers["x-fal-billable-units"])) < math.inf:
            usage["billable_units"] = units
    return usage


def _ended(seen: Observation, request: _Request) -> Observation:
    code = request.result_status if type(request.result_status) is int else None
    seen = replace(seen, metrics=payloads.metrics_text(request.metrics))
    if request.status == "OK" or (code is not None and code < 300):
        output = payloads.output_text(request.payload)
        return replace(seen, state="completed", output=output, partial=output is None)
    if request.status == "COMPLETED" and code is None:
        return replace(seen, partial=True)
    if code == 404 and not request.error:
        return replace(seen, state="completed", output_removed=True)
    # The status reply also shows a cancel, even after the result has expired.
    says_canceled = (
        request.error_type == "client_cancelled" or request.error == f"Invalid status code: {CLIENT_CANCELED}"
    )
    if code == CLIENT_CANCELED or says_canceled:
        return replace(seen, state="canceled")
    detail = None if request.payload == NULL or code == 404 else payloads.parse_error(bytes(request.payload))[0]
    said = ": ".join(filter(None, (payloads.message(request.error), detail)))
    return replace(seen, state="failed", error=payloads.message(said))


def _listed(payload: bytes) -> Record:
    item, _ = payloads.decoded(payload, partial(msgspec.json.decode, type=_Listed), "a request")
    seen = Observation(payloads.checked_id(item.request_id), "listed")
    return Record(seen, b"", None, None if item.json_input == NULL else item.json_input, payloads.moment(item.sent_at))
