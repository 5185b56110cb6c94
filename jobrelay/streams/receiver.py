"""Receives providers' webhooks: it verifies each one, publishes it to Kafka, and only then answers.

A 2xx therefore means that the broker has the event. If the process dies or Kafka is down before that, the provider
retries or a poll finds the result, and the ledger ignores any duplicate. The receiver needs no database.

A webhook can arrive before the reply to the create that caused it. The token in its URL names the job and the attempt,
so it can be matched without the provider's id.
"""

import asyncio
import logging
from collections.abc import Mapping

import orjson
from starlette.types import Receive, Scope, Send

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.types import NotJson, Record, Unreadable
from jobrelay.net import asgi
from jobrelay.net.hosts import HostRules
from jobrelay.net.http import CallFailed
from jobrelay.net.tokens import PROBE_JOB_ID, WebhookTokens, token_in
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.observation import ProviderEvent
from jobrelay.settings import Settings
from jobrelay.streams.intake import Intake, new_event

log = logging.getLogger(__name__)

PATH = "/webhooks/"
FORWARD_SECONDS = 15

# These headers describe one connection, so they are not forwarded.
_OF_THIS_HOP = b"host content-length connection keep-alive transfer-encoding expect te upgrade".split()


class Receiver:
    """This is a bare ASGI handler, because a framework's routing would cost more than all the work here."""

    def __init__(self, settings: Settings, adapters: Mapping[str, Adapter], intake: Intake) -> None:
        self._adapters = adapters
        self._intake = intake
        self._limits = settings.limits
        self._forwarders = {
            name: _Forwarder(it, url) for name, it in adapters.items() if (url := it.account.forward_url)
        }
        self._tokens = WebhookTokens(settings.secret_key.get_secret_value())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            status, answer = await self._receive(scope, receive)
        except (Refusal, Unavailable) as error:
            log.warning("Refused a webhook: %s", error)
            await asgi.refuse(send, error)
        else:
            await asgi.respond(send, status, answer)

    async def _receive(self, scope: Scope, receive: Receive) -> tuple[int, bytes]:
        provider, _, token = scope["path"].removeprefix(PATH).rstrip("/").partition("/")
        adapter = self._adapters.get(provider)
        if adapter is None:
            raise Refusal(404, "provider_unknown", f"No provider is named {provider[:80]!r} in the settings.")
        if scope["method"] != "POST":
            raise Refusal(405, "method_not_allowed", "A webhook is a POST.")
        event = new_event(provider, "webhook")
        if token:
            named = self._tokens.read(provider, token)
            if named is None:
                raise Refusal(401, "token_invalid", "The URL's token was not made with this secret_key.")
            if named[0] == PROBE_JOB_ID:
                return 200, b'{"status":"probe"}'
            event.job_id, event.attempt = named

        body = await asgi.read_body(scope, receive, self._limits.body_bytes_max)
        await adapter.verify(dict(scope["headers"]), body, has_token=bool(token))
        if token or provider not in self._forwarders:
            return await self._publish(adapter, event, body, token)
        # Forward and publish concurrently, so that a failure of one does not stop the other.
        forwarding = asyncio.create_task(self._forwarders[provider].forward(scope, body))
        try:
            answer = await self._publish(adapter, event, body, token)
        finally:
            failure = await forwarding
        if failure:
            raise Refusal(
                502, "forward_failed", f"The webhook is recorded, but forward_url did not take it: {failure}."
            )
        return answer

    async def _publish(self, adapter: Adapter, event: ProviderEvent, body: bytes, token: str) -> tuple[int, bytes]:
        try:
            record = adapter.parse(body)
        except Unreadable as problem:
            await self._intake.publish_unreadable(event, body, problem)
            if isinstance(problem, NotJson):
                raise Refusal(400, "body_malformed", f"The body is verified, but malformed. {problem}") from None
            return 202, orjson.dumps({"status": "kept", "detail": f"The body moves no job. {problem}"})
        self._compare_echo(event, record, token)
        await self._intake.publish(event, record)
        return 200, b""  # The answer is empty, because a body would cost a second packet.

    def _compare_echo(self, event: ProviderEvent, record: Record, url_token: str) -> None:
        """Check the URL that the webhook came to against the URL that its body echoes.

        The signature covers only the body. Without this check, one job's signed body could be sent to another job's
        URL.
        """
        if record.webhook_url is None:
            return
        token = token_in(record.webhook_url)
        if token == url_token:
            event.echoed = True
            return
        named = self._tokens.read(event.provider, token) if token else None
        if event.job_id and named != (event.job_id, event.attempt):
            raise Refusal(401, "url_mismatch", "The signed body was meant for another webhook URL.")
        if named:
            event.job_id, event.attempt = named
        event.echoed, event.foreign = named is not None, named is None


class _Forwarder:
    """Passes a provider's webhooks on to the handler that had them before jobrelay.

    It sends the same body, headers and query, so that the old handler's signature check still passes. It never
    retries: the receiver answers a failure with an error, and the provider then sends the webhook again.
    """

    def __init__(self, adapter: Adapter, url: str) -> None:
        self._client = adapter.client(HostRules.only_host_of(url), FORWARD_SECONDS)
        self._url = url

    async def forward(self, scope: Scope, body: bytes) -> str | None:
        """Returns why it failed, if it did."""
        query = scope["query_string"].decode("latin-1")
        headers = {
            name.decode(): value.decode()
            for name, value in scope["headers"]
            if name not in _OF_THIS_HOP and value.isascii()
        }
        try:
            reply = await self._client.call(
                "POST", self._url + (f"?{query}" if query else ""), headers, body, bytes_max=None
            )
        except CallFailed:
            return "it cannot be reached"  # The host is left out, because the provider shows this answer.
        return None if 200 <= reply.status < 300 else f"it answered {reply.status}"
