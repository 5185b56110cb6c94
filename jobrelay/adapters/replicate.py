"""Replicate's predictions and trainings. It has no idempotency key, so every POST that arrives is a bill."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from datetime import datetime, timedelta
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
import orjson
from msgspec import Raw, Struct

from jobrelay.adapters import payloads, standard_webhooks
from jobrelay.adapters.base import Adapter
from jobrelay.adapters.multipart import multipart
from jobrelay.adapters.payloads import NULL
from jobrelay.adapters.types import (
    InputFile,
    Listing,
    Live,
    Order,
    ProviderJob,
    Record,
    Traits,
    Unreadable,
)
from jobrelay.net.hosts import HostRules, host_of
from jobrelay.schemas import signing
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.identity import UNKNOWN_MODEL
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.states import State, is_end
from jobrelay.schemas.text import JsonText
from jobrelay.settings import Settings

STATES: dict[str, State] = {
    "starting": "queued",
    "processing": "running",
    "succeeded": "completed",
    "failed": "failed",
    "canceled": "canceled",
    "aborted": "failed",
}

# Whether the hour counts from creation or from the end is not documented, so take the earlier.
RETENTION = timedelta(hours=1)

TRAININGS = "trainings/"
DEPLOYMENTS = "deployments/"

_NAME = r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*"
_OFFICIAL = re.compile(_NAME, re.ASCII)
_DEPLOYMENT = re.compile(f"{DEPLOYMENTS}{_NAME}", re.ASCII)
_VERSION = re.compile(f"(?:{_NAME}:)?[0-9a-f]{{64}}", re.ASCII)
_TRAINING = re.compile(rf"{TRAININGS}({_NAME}):([0-9a-f]{{64}})\?destination=({_NAME})", re.ASCII)
# Models show their progress only as tqdm's bar in the logs, such as ` 40%|████      | 2/5`.
_PROGRESS_BAR = re.compile(r"\b(100|[0-9]{1,2})%\|[^|\n]*\| *[0-9]+/[0-9]")
_STREAM_HOSTS = ("*.replicate.com", "*.replicate.net")


class _Prediction(Struct, gc=False):
    id: str
    status: str
    model: Any = None
    input: Raw = NULL
    output: Raw = NULL
    logs: Raw = NULL
    metrics: Raw = NULL
    urls: Raw = NULL
    error: Any = None
    data_removed: Any = False
    webhook: Any = None
    created_at: Any = None


class _Page(Struct):
    results: list[Raw]
    next: Any = None


class _FileUrls(Struct):
    get: str


class _File(Struct):
    urls: _FileUrls


class _Secret(Struct):
    key: str


_decode = msgspec.json.Decoder(_Prediction).decode


class ReplicateAdapter(Adapter):
    title = "Replicate"
    traits = Traits(
        base_url="https://api.replicate.com/v1",
        asset_hosts=("replicate.delivery", "*.replicate.delivery"),
        reads_per_second=50,
        # A run is cut off after 30 minutes, but queues and cold starts are not, and the limit can be raised.
        deadline_seconds=86_400,
        longer_deadlines=((TRAININGS, 7 * 86_400),),
        has_live=True,
        forgets_jobs=False,
        list_is_complete=True,
        models_of_lists=(UNKNOWN_MODEL, TRAININGS + UNKNOWN_MODEL),
        shows_webhook_url=True,
        lists_by_time=True,
        upload_bytes_max=100 * 1024 * 1024,
        run_seconds=("predict_time", 1),
        bills_failures_of=(DEPLOYMENTS,),
    )

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self._verifier = standard_webhooks.Verifier(name, settings, self._fetch_secret)
        self._streams = self.client(HostRules([host_of(self.base_url)], _STREAM_HOSTS))

    def check_model(self, model: str) -> None:
        _route(model)

    async def upload(self, file: InputFile) -> str:
        reply = await self.call("POST", "/files", *multipart({"content": file}))
        return payloads.decoded(reply, msgspec.json.Decoder(_File).decode, "a file")[0].urls.get

    async def create(self, order: Order) -> Record:
        path, body = _route(order.model)
        body["input"] = orjson.Fragment(order.input)
        if order.webhook_url:
            # Ask for `start` too, so that a create whose reply is lost soon reveals its id.
            events = ["start", "output", "logs", "completed"] if order.wants_live else ["start", "completed"]
            body |= {"webhook": order.webhook_url, "webhook_events_filter": events}
        return self.record(await self.call("POST", path, orjson.dumps(body)))

    async def read(self, job: ProviderJob) -> Record:
        return self.record(await self.call("GET", _path_of(job)), job)

    async def cancel(self, job: ProviderJob) -> Record:
        return self.record(await self.call("POST", f"{_path_of(job)}/cancel"), job)

    def where_to_find(self, model: str, job_input: JsonText | None) -> str:
        return "/trainings" if model.startswith(TRAININGS) else "/predictions"

    async def find(self, where: str, after: datetime, before: datetime, cursor: str | None) -> Listing:
        query = cursor or urlencode({"created_after": after.isoformat(), "created_before": before.isoformat()})
        try:
            return parse_page(await self.call("GET", f"{where}?{query}"))
        except Unreadable as error:
            raise self.unreadable(error) from None

    async def tokens(self, stream_url: str) -> AsyncIterator[str]:
        async with aclosing(self._streams.events(stream_url)) as events:
            async for event in events:
                if event.name == "done":
                    return
                if event.name == "output":
                    yield event.data

    async def check_key(self) -> bool:
        await self.call("GET", "/webhooks/default/secret")
        return True

    def parse(self, payload: bytes) -> Record:
        return self.with_last_logs(parse_prediction(payload))

    def parse_live(self, payload: bytes) -> Live:
        return parse_live_prediction(payload)

    async def verify(self, headers: Mapping[bytes, bytes], body: bytes, *, has_token: bool = False) -> None:
        await self._verifier.verify(headers, body)

    async def prepare_to_verify(self) -> None:
        await self._verifier.keys.refresh()

    async def signing_keys(self) -> Sequence[bytes]:
        return await self._verifier.keys.current()

    async def _fetch_secret(self) -> list[bytes]:
        secret = msgspec.json.decode(await self.call("GET", "/webhooks/default/secret"), type=_Secret)
        return [signing.signing_key(secret.key)]


def _route(model: str) -> tuple[str, dict[str, object]]:
    if _VERSION.fullmatch(model):
        return "/predictions", {"version": model}
    if _DEPLOYMENT.fullmatch(model):
        return f"/{model}/predictions", {}
    if _OFFICIAL.fullmatch(model):
        return f"/models/{model}/predictions", {}
    if training := _TRAINING.fullmatch(model):
        return f"/models/{training[1]}/versions/{training[2]}/trainings", {"destination": training[3]}
    raise Refusal(
        400,
        "invalid_model",
        "A Replicate model is owner/name, owner/name:version, a 64-digit version id, deployments/owner/name, "
        "or trainings/owner/name:version?destination=owner/name.",
    )


def _path_of(job: ProviderJob) -> str:
    return f"/{'trainings' if job.model.startswith(TRAININGS) else 'predictions'}/{quote(job.id, safe='')}"


def parse_prediction(payload: bytes) -> Record:
    prediction, payload = payloads.decoded(payload, _decode, "a prediction")
    state = STATES.get(prediction.status)
    has_ended = is_end(state)
    output = payloads.output_text(prediction.output) if has_ended else None
    removed = prediction.data_removed is True and not output
    created_at, model = payloads.moment(prediction.created_at), payloads.label(prediction.model, 240)
    if b"trainings" in bytes(prediction.urls):
        # With this prefix, an adopted training is read from the route for trainings.
        model = f"{TRAININGS}{model or UNKNOWN_MODEL}"
    error = payloads.message(prediction.error)
    if error is None and prediction.status == "aborted":
        error = "Replicate ended the prediction before it started."
    observation = Observation(
        provider_job_id=payloads.checked_id(prediction.id),
        status=prediction.status if state else payloads.label(prediction.status) or "",
        state=state,
        model=model,
        output=output,
        expires_at=created_at + RETENTION if created_at and output else None,
        output_removed=removed,
        partial=state == "completed" and not output and not removed,
        error=error,
        metrics=payloads.metrics_text(prediction.metrics) if has_ended else None,
        output_chars=0 if has_ended else _content_chars(prediction.output),
        log_chars=0 if has_ended else _content_chars(prediction.logs),
    )
    webhook_url = prediction.webhook if isinstance(prediction.webhook, str) else None
    return Record(observation, payload, webhook_url, None if prediction.input == NULL else prediction.input, created_at)


def parse_live_prediction(payload: bytes) -> Live:
    prediction = _decode(payload)
    logs, urls = payloads.value_of(prediction.logs), payloads.value_of(prediction.urls)
    stream_url = urls.get("stream") if isinstance(urls, dict) else None
    # A stream under /v1/files/ carries the provider's links rather than text.
    is_text = isinstance(stream_url, str) and "/v1/files/" not in stream_url
    logs = logs if isinstance(logs, str) else None
    percentages = _PROGRESS_BAR.findall(logs or "")
    return Live(
        payloads.output_text(Raw(msgspec.json.encode(payloads.value_of(prediction.output)))),
        logs,
        int(percentages[-1]) / 100 if percentages else None,
        stream_url if is_text else None,
    )


def _content_chars(raw: Raw) -> int:
    return 0 if raw == NULL else max(0, len(raw) - len('""'))


def parse_page(payload: bytes) -> Listing:
    """The cursor is only the query of the next page's URL, so no reply can send the key to another host."""
    page, _ = payloads.decoded(payload, partial(msgspec.json.decode, type=_Page), "a list of predictions")
    next_query = page.next.partition("?")[2] if page.next and isinstance(page.next, str) else None
    return Listing(payloads.listed(page.results, parse_prediction), next_query)
