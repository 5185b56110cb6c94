"""Replicate's HTTP API. It has no idempotency key, so every POST that arrives is a bill."""

import asyncio
import re
import time
from collections.abc import Mapping
from datetime import datetime
from urllib.parse import quote, urlencode

import msgspec
import orjson

from jobrelay.adapters import standard_webhooks
from jobrelay.adapters.base import Adapter, Defaults, Listing, NoSuchJob, NotNow, Record, Rejected, Unreadable
from jobrelay.adapters.replicate.payloads import parse_error, parse_page, parse_prediction, without_inputs
from jobrelay.runtime.http import CallFailed, retry_after_seconds
from jobrelay.schemas.errors import Refusal, SettingsError, Unavailable
from jobrelay.schemas.settings import Settings
from jobrelay.schemas.text import JsonText

_NAME = r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*"
_OFFICIAL = re.compile(_NAME, re.ASCII)
_DEPLOYMENT = re.compile(f"deployments/{_NAME}", re.ASCII)
_VERSION = re.compile(f"(?:{_NAME}:)?[0-9a-f]{{64}}", re.ASCII)

# A bad signature may mean a rotated secret, but strangers must not be able to spend our reads.
SECRET_REFETCH_SECONDS = 60
SECRET_RETRY_SECONDS = 2
_ACCOUNT_REFUSALS = (401, 402, 429)
_REQUEST_REFUSALS = (400, 403, 404, 405, 409, 413, 415, 422)


class ReplicateAdapter(Adapter):
    defaults = Defaults(
        base_url="https://api.replicate.com/v1",
        asset_hosts=("replicate.delivery", "*.replicate.delivery"),
        creates_per_second=10,
        reads_per_second=50,
        # A run is cut off after 30 minutes, but queues and cold starts are not, and the limit can be raised.
        deadline_seconds=86_400,
    )

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self._api_key = self.account.api_key.get_secret_value()
        self._headers = {"Authorization": f"Bearer {self._api_key}", "Content-Type": "application/json"}
        try:
            secrets = (secret.get_secret_value() for secret in self.account.webhook_secret)
            self._keys = [standard_webhooks.signing_key(secret) for secret in secrets]
        except ValueError:
            raise SettingsError(f"providers.{name}.webhook_secret must be whsec_ and then base64.") from None
        self._fetching = asyncio.Lock()
        self._fetch_again_at = 0.0

    def check_model(self, model: str) -> None:
        _route(model)

    async def create(self, model: str, job_input: JsonText, webhook_url: str | None) -> Record:
        path, body = _route(model)
        body["input"] = orjson.Fragment(job_input)
        if webhook_url:
            # `start` too, so that a create whose reply is lost soon reveals its id.
            body |= {"webhook": webhook_url, "webhook_events_filter": ["start", "completed"]}
        return _prediction(await self._call("POST", path, orjson.dumps(body)))

    def parse(self, payload: bytes) -> Record:
        return parse_prediction(payload)

    def redact(self, payload: bytes) -> bytes:
        return without_inputs(payload)

    async def read(self, provider_job_id: str) -> Record:
        return await self._about(provider_job_id, "GET", "")

    async def cancel(self, provider_job_id: str) -> Record:
        return await self._about(provider_job_id, "POST", "/cancel")

    async def _about(self, provider_job_id: str, method: str, action: str) -> Record:
        record = _prediction(await self._call(method, f"/predictions/{quote(provider_job_id, safe='')}{action}"))
        if record.observation.provider_job_id != provider_job_id:
            raise CallFailed("Replicate answered about another prediction.")
        return record

    async def find(self, after: datetime, before: datetime, cursor: str | None) -> Listing:
        query = cursor or urlencode({"created_after": after.isoformat(), "created_before": before.isoformat()})
        try:
            return Listing(*parse_page(await self._call("GET", f"/predictions?{query}")))
        except Unreadable as error:
            raise CallFailed(f"Replicate's reply cannot be read. {error}") from None

    async def _call(self, method: str, path: str, body: bytes | None = None) -> bytes:
        # A reply echoes the input, which may fill a whole body, and adds the result.
        bytes_max = 2 * self.limits.body_bytes_max
        reply = await self.api.call(method, self.base_url + path, self._headers, body, bytes_max=bytes_max)
        if 200 <= reply.status < 300:
            return reply.body
        detail, wait_seconds = parse_error(reply.body)
        reason = f"Replicate answered {reply.status}: {detail}".replace(self._api_key, "***")
        if reply.status in _ACCOUNT_REFUSALS:
            waits = [wait for wait in (wait_seconds, retry_after_seconds(reply.headers)) if wait is not None]
            raise NotNow(reason, max(waits, default=None))
        if reply.status in _REQUEST_REFUSALS:
            raise NoSuchJob(reason) if reply.status == 404 else Rejected(reason)
        raise CallFailed(reason)

    async def verify(self, headers: Mapping[bytes, bytes], body: bytes) -> None:
        standard_webhooks.check_headers(headers, time.time(), self.limits.signature_age_seconds_max)
        if standard_webhooks.is_signed(self._keys, headers, body):
            return
        await self.prepare_to_verify()
        if not standard_webhooks.is_signed(self._keys, headers, body):
            raise Refusal(401, "signature_mismatch", "The signature matches no webhook_secret of this account.")

    async def prepare_to_verify(self) -> None:
        if self.account.webhook_secret:
            return
        async with self._fetching:
            why = "the last try failed"
            if time.monotonic() >= self._fetch_again_at:
                try:
                    secret = msgspec.json.decode(await self._call("GET", "/webhooks/default/secret"), type=_Secret)
                    self._keys = [standard_webhooks.signing_key(secret.key)]
                except (CallFailed, ValueError, msgspec.DecodeError) as error:
                    why = str(error)
                wait = SECRET_REFETCH_SECONDS if self._keys else SECRET_RETRY_SECONDS
                self._fetch_again_at = time.monotonic() + wait
            if not self._keys:
                raise Unavailable(f"The signing secret of {self.name} could not be fetched: {why}")


class _Secret(msgspec.Struct):
    key: str


def _route(model: str) -> tuple[str, dict[str, object]]:
    if _VERSION.fullmatch(model):
        return "/predictions", {"version": model}
    if _DEPLOYMENT.fullmatch(model):
        return f"/{model}/predictions", {}
    if _OFFICIAL.fullmatch(model):
        return f"/models/{model}/predictions", {}
    raise Refusal(
        400,
        "invalid_model",
        "A Replicate model is owner/name, owner/name:version, a 64-digit version id, or deployments/owner/name.",
    )


def _prediction(payload: bytes) -> Record:
    try:
        return parse_prediction(payload)
    except Unreadable as error:
        raise CallFailed(f"Replicate's reply cannot be read. {error}") from None
