"""Signed callbacks, as Standard Webhooks describes them."""

import base64
import ipaddress
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from jobrelay.adapters.standard_webhooks import sign
from jobrelay.ledger import keys
from jobrelay.ledger.claims import Claim
from jobrelay.ledger.database import Database
from jobrelay.runtime.batching import Batcher
from jobrelay.runtime.hosts import HostRules, is_public
from jobrelay.runtime.http import CallFailed, GuardedClient, HostRefused, retry_after_seconds
from jobrelay.runtime.tokens import derived_key
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.events import completion_event, completion_id
from jobrelay.schemas.facts import CallbackAnswered, Report
from jobrelay.schemas.settings import CallbackSettings, Settings
from jobrelay.schemas.views import CallbackSecret

CALLS_PER_HOST = 16
OVERLAP = timedelta(days=1)


def _client(callbacks: CallbackSettings) -> GuardedClient:
    return GuardedClient(HostRules(callbacks.private_hosts, public=["*"]), callbacks.timeout_seconds)


def check_callback_url(url: str, callbacks: CallbackSettings) -> None:
    """Refuse at once what can be seen to fail. A name's addresses are checked as each call connects."""
    try:
        target = _client(callbacks).check(url)
    except HostRefused:
        raise Refusal(400, "callback_url_refused", "`callback_url` is not a valid URL.") from None
    problem = None
    if target.raw_host.decode() not in callbacks.private_hosts:
        problem = None if target.scheme == "https" else "must start with https://"
        with suppress(ValueError):
            problem = problem if is_public(str(ipaddress.ip_address(target.host))) else "is a private address"
    if problem:
        detail = f"`callback_url` {problem}, unless its host is in callbacks.private_hosts."
        raise Refusal(400, "callback_url_refused", detail)
    if target.userinfo:
        raise Refusal(
            400, "callback_url_refused", "`callback_url` must hold no user or password. Callbacks are signed."
        )


class CallbackSecrets:
    """Each tenant's secret derives from `secret_key` and a generation, so the ledger holds none."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._secret_key = settings.secret_key.get_secret_value()
        self._database = database

    def _key(self, tenant: str, generation: int) -> bytes:
        return derived_key(self._secret_key, f"callbacks {tenant} {generation}")

    async def current(self, tenant: str) -> CallbackSecret:
        generation, since = await keys.callback_generation(self._database, tenant)
        overlaps = since is not None and since + OVERLAP > datetime.now(UTC)
        secret = f"whsec_{base64.b64encode(self._key(tenant, generation)).decode()}"
        return CallbackSecret(secret, generation, since + OVERLAP if since and overlaps else None)

    async def rotate(self, tenant: str, from_generation: int) -> CallbackSecret:
        await keys.rotate_callback_secret(self._database, tenant, from_generation)
        return await self.current(tenant)

    async def signing_keys(self, tenants: list[str]) -> list[list[bytes]]:
        found = {}
        for tenant in set(tenants):
            secret = await self.current(tenant)
            oldest = secret.generation - bool(secret.previous_expires_at)
            found[tenant] = [self._key(tenant, generation) for generation in range(secret.generation, oldest - 1, -1)]
        return [found[tenant] for tenant in tenants]


class Notifier:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._api_url = settings.api_url
        self._client = _client(settings.callbacks)
        self._keys = Batcher[str, list[bytes]](CallbackSecrets(settings, database).signing_keys)

    async def notify(self, claim: Claim) -> Report:
        row = claim.job.row
        signing_keys = await self._keys.submit(row.tenant)
        body = completion_event(claim.job, self._api_url).value
        event_id, timestamp = completion_id(row.job_id), str(int(time.time()))
        signatures = (sign(key, event_id.encode(), timestamp.encode(), body).decode() for key in signing_keys)
        headers = {
            "Content-Type": "application/json",
            "webhook-id": event_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": " ".join(signatures),
        }
        try:
            reply = await self._client.call("POST", row.callback_url or "", headers, body, bytes_max=None)
        except CallFailed as error:
            return CallbackAnswered(row.job_id, claim.lease_id, str(error), delivered=False)
        return CallbackAnswered(
            row.job_id,
            claim.lease_id,
            f"the endpoint answered {reply.status}",
            delivered=200 <= reply.status < 300,
            retry_after_seconds=retry_after_seconds(reply.headers),
            is_final=reply.status == 410,
        )

    async def close(self) -> None:
        await self._client.close()
