"""Signed callbacks, as Standard Webhooks describes them."""

import asyncio
import base64
import ipaddress
import re
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Protocol
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import msgspec

from jobrelay.adapters.types import Live
from jobrelay.ledger import keys
from jobrelay.ledger.claims import Claim
from jobrelay.ledger.database import Database
from jobrelay.lifecycle.draft import callback_url_of
from jobrelay.lifecycle.facts import CallbackAnswered, ProgressSent, Report
from jobrelay.net.hosts import HostRules, is_public
from jobrelay.net.http import CallFailed, GuardedClient, HostRefused, Reply, retry_after_seconds
from jobrelay.net.tokens import derived_keys
from jobrelay.net.urls import host_in, parse_url
from jobrelay.runtime.batching import Batcher
from jobrelay.schemas.errors import Refusal, SettingsError
from jobrelay.schemas.events import completion_event, completion_id
from jobrelay.schemas.names import new_id
from jobrelay.schemas.records import JobRecord, WebhookFilter
from jobrelay.schemas.signing import sign
from jobrelay.schemas.views import CallbackSecret
from jobrelay.settings import CallbackSettings, Settings
from jobrelay.workers.live import LiveOutputs

CALLS_PER_HOST = 16  # For each tenant.
CALLS_PER_HOST_IN_ALL = 64
OVERLAP = timedelta(days=1)  # After a rotation, callbacks are signed with the old secret too for this long.
HOST_NAME_CHARS_MAX = 253

# Underscores are common in the names of containers. A name that ends in a number is an address to a resolver.
_LABEL = r"(?!-)[a-z0-9_-]{1,63}(?<!-)"
_HOST_NAME = re.compile(rf"({_LABEL}\.)*(?!(\d+|0x[0-9a-f]*)$){_LABEL}")
_AUTHORITY = re.compile(r"(?:.*@)?(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<host>[^:]+?)\.?)(?::(?P<port>\d{0,5}))?")


def _client(callbacks: CallbackSettings) -> GuardedClient:
    return GuardedClient(HostRules(callbacks.private_hosts, public=["*"]), callbacks.timeout_seconds)


def _has_valid_host(url: str) -> bool:
    """The HTTP client would escape an odd host, and fail only when it calls."""
    try:
        parts = _AUTHORITY.fullmatch(urlsplit(url).netloc.lower())
        if parts is None or not 0 < int(parts["port"] or 1) < 65536:
            return False
        if parts["ipv6"]:
            ipaddress.IPv6Address(parts["ipv6"])
        elif len(parts["host"]) > HOST_NAME_CHARS_MAX or not _HOST_NAME.fullmatch(parts["host"]):
            ipaddress.IPv4Address(urlsplit(url).hostname)
        return bool(parse_url(url).host)  # It raises for a name that is not valid IDNA.
    except ValueError:
        return False


def check_callback_url(url: str, callbacks: CallbackSettings) -> None:
    """Refuse at once what can be seen to fail. A name's addresses are checked as each call connects."""
    if not _has_valid_host(url):
        raise Refusal(400, "callback_url_refused", "`callback_url` is not a valid URL: check its host and port.")
    try:
        target = _client(callbacks).check(url)
    except HostRefused:
        raise Refusal(400, "callback_url_refused", "`callback_url` is not a valid URL.") from None
    problem = None
    if host_in(target) not in callbacks.private_hosts:
        problem = None if target.scheme == "https" else "must start with https://"
        with suppress(ValueError):
            problem = problem if is_public(str(ipaddress.ip_address(host_in(target)))) else "is a private address"
    if problem:
        detail = f"`callback_url` {problem}, unless its host is in callbacks.private_hosts."
        raise Refusal(400, "callback_url_refused", detail)
    if urlsplit(url).netloc.rpartition("@")[0]:
        raise Refusal(
            400, "callback_url_refused", "`callback_url` must hold no user or password. Callbacks are signed."
        )


def check_standing_endpoints(settings: Settings) -> None:
    for name, tenant in settings.tenants.items():
        if tenant.callback_url is not None:
            try:
                check_callback_url(tenant.callback_url.get_secret_value(), settings.callbacks)
            except Refusal as refusal:
                raise SettingsError(f"In [tenants.{name}], {refusal}") from None


class CallbackSecrets:
    """Each tenant's secret derives from `secret_key` and a generation, so the ledger holds none."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._secret_keys = settings.secret_keys
        self._database = database

    def _keys(self, tenant: str, generation: int) -> list[bytes]:
        """There is one for each secret key, and callbacks are signed with all. Tenants are shown the first."""
        return derived_keys(self._secret_keys, f"callbacks {tenant} {generation}")

    async def current(self, tenant: str) -> CallbackSecret:
        generation, since = await keys.callback_generation(self._database, tenant)
        previous_expires_at = since + OVERLAP if since and since + OVERLAP > datetime.now(UTC) else None
        secret = f"whsec_{base64.b64encode(self._keys(tenant, generation)[0]).decode()}"
        return CallbackSecret(secret, generation, previous_expires_at)

    async def signing_keys(self, tenants: list[str]) -> list[list[bytes]]:
        found = {}
        for tenant in set(tenants):
            secret = await self.current(tenant)
            oldest = secret.generation - bool(secret.previous_expires_at)
            found[tenant] = [key for it in range(secret.generation, oldest - 1, -1) for key in self._keys(tenant, it)]
        return [found[tenant] for tenant in tenants]


class Predictions(Protocol):
    """Shows a job in Replicate's format, for the callbacks of jobs that were made through the facade."""

    async def so_far(self, job: JobRecord, shown: Live) -> object: ...

    async def ended(self, job: JobRecord) -> object: ...


class _Host:
    """The calls under way to one host. No tenant has more than are still free, and one that has none never waits."""

    def __init__(self) -> None:
        self._calls = Counter[str]()
        self._freed = asyncio.Condition()

    @asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        async with self._freed:
            await self._freed.wait_for(
                lambda: self._calls[tenant] < max(1, min(CALLS_PER_HOST, CALLS_PER_HOST_IN_ALL - self._calls.total()))
            )
            self._calls[tenant] += 1
        try:
            yield
        finally:
            self._calls[tenant] -= 1
            async with self._freed:
                self._freed.notify_all()


class Notifier:
    def __init__(self, settings: Settings, database: Database, predictions: Predictions, outputs: LiveOutputs) -> None:
        check_standing_endpoints(settings)
        self._tenants = settings.tenants
        self._api_url = settings.api_url
        self._client = _client(settings.callbacks)
        self._keys = Batcher[str, list[bytes]](CallbackSecrets(settings, database).signing_keys)
        self._predictions = predictions
        self._outputs = outputs
        self._hosts = WeakValueDictionary[str, _Host]()

    async def notify(self, claim: Claim) -> Report:
        row, lease = claim.job.row, (claim.job_id, claim.lease_id)
        if (url := callback_url_of(row, self._tenants)) is None:
            # It is tried again, since this may be the last process that has the old settings.
            return CallbackAnswered(*lease, f"tenants.{row.tenant}.callback_url is not set", delivered=False)
        if row.webhook:
            body = msgspec.json.encode(await self._predictions.ended(claim.job))
        else:
            body = completion_event(claim.job, self._api_url).value
        return await self.deliver(row.tenant, url, completion_id(row.job_id), body, lease)

    async def deliver(
        self, tenant: str, url: str, event_id: str, body: bytes, lease: tuple[str, str]
    ) -> CallbackAnswered:
        try:
            reply = await self._post(tenant, url, event_id, body)
        except CallFailed as error:
            return CallbackAnswered(*lease, str(error), delivered=False)
        return CallbackAnswered(
            *lease,
            f"the endpoint answered {reply.status}",
            delivered=200 <= reply.status < 300,
            retry_after_seconds=retry_after_seconds(reply.headers),
            is_final=reply.status == 410,
        )

    async def tell_progress(self, claim: Claim) -> Report:
        """A `start`, `output` or `logs` webhook in Replicate's format."""
        row, webhook = claim.job.row, claim.job.row.webhook or WebhookFilter(())
        shown = await self._outputs.of(claim.job, fresh_seconds=0) if webhook.live_chars else Live()
        has_news = ("output" in webhook.events and shown.output) or ("logs" in webhook.events and shown.logs)
        if webhook.start_is_due or has_news:
            body = msgspec.json.encode(await self._predictions.so_far(claim.job, shown))
            with suppress(CallFailed):
                await self._post(row.tenant, row.callback_url or "", new_id("msg"), body)
        return ProgressSent(row.job_id, claim.lease_id, was_start=webhook.start_is_due)

    async def _post(self, tenant: str, url: str, event_id: str, body: bytes) -> Reply:
        host = self._hosts.setdefault(urlsplit(url).netloc.lower(), _Host())
        async with host.turn(tenant):
            return await self._sign_and_post(tenant, url, event_id, body)

    async def _sign_and_post(self, tenant: str, url: str, event_id: str, body: bytes) -> Reply:
        signing_keys, timestamp = await self._keys.submit(tenant), str(int(time.time()))
        signatures = (sign(key, event_id.encode(), timestamp.encode(), body).decode() for key in signing_keys)
        headers = {
            "Content-Type": "application/json",
            "webhook-id": event_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": " ".join(signatures),
        }
        return await self._client.call("POST", url, headers, body, bytes_max=None)

    async def close(self) -> None:
        await self._client.close()
