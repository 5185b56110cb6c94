"""Receives providers' webhooks: it verifies each one, publishes it to Kafka, and only then answers.

A 2xx therefore means that the broker has the event. If the process dies or Kafka is down before that, the provider
retries or a poll finds the result, and the ledger ignores any duplicate. The receiver needs no database.

A webhook can arrive before the reply to the create that caused it. The token in its URL names the job and the attempt,
so it can be matched without the provider's id.
"""

import logging
from collections.abc import Mapping

import orjson
from starlette.types import Receive, Scope, Send

from jobrelay.adapters.addresses import PATH, Addresses
from jobrelay.adapters.base import Adapter
from jobrelay.adapters.resigning import Resigner
from jobrelay.adapters.types import NotJson, Record, Unreadable
from jobrelay.net import asgi
from jobrelay.net.sealing import Webhook
from jobrelay.net.tokens import PROBE_JOB_ID, WebhookTokens, receiver_keys, token_in
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.observation import ProviderEvent
from jobrelay.settings import Settings
from jobrelay.streams.intake import Intake, new_event

log = logging.getLogger(__name__)

KEY_SET = "jwks.json"

# These headers describe one connection, so they are not forwarded.
_OF_THIS_HOP = b"host content-length connection keep-alive transfer-encoding expect te upgrade".split()


class Receiver:
    """This is a bare ASGI handler, because a framework's routing would cost more than all the work here."""

    def __init__(self, settings: Settings, adapters: Mapping[str, Adapter], intake: Intake) -> None:
        self._adapters = adapters
        self._intake = intake
        self._limits = settings.limits
        self._tokens = WebhookTokens(*receiver_keys(settings))
        self._addresses = {name: Addresses(settings, it) for name, it in adapters.items()}
        self._resigners = {name: Resigner(settings, it) for name, it in adapters.items()}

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
            if (scope["method"], token) == ("GET", KEY_SET):
                return 200, orjson.dumps(await self._resigners[provider].key_set())
            raise Refusal(405, "method_not_allowed", "A webhook is a POST.")
        event = new_event(provider, "webhook")
        if named := token and self._tokens.read(provider, token):
            if named[0] == PROBE_JOB_ID:
                return 200, b'{"status":"probe"}'
            event.job_id, event.attempt = named
        elif token and not self._addresses[provider].owner(token):
            detail = "The URL's token was not made with this secret_key, or its tenant may no longer use the account."
            raise Refusal(401, "token_invalid", detail)

        body = await asgi.read_body(scope, receive, self._limits.body_bytes_max)
        # A tenant's URL is not tied to one job, so it stands in for a signature only where the body is not believed.
        has_token = bool(named or (token and adapter.traits.webhooks_are_hints))
        await adapter.verify(dict(scope["headers"]), body, has_token=has_token)
        forward = _as_received(scope, body) if adapter.account.forward_url and not named else None
        try:
            record = adapter.parse(body)
        except Unreadable as problem:
            self._read_address(event, None, token, scope)
            await self._intake.publish_unreadable(event, body, problem, forward)
            if isinstance(problem, NotJson):
                raise Refusal(400, "body_malformed", f"The body is verified, but malformed. {problem}") from None
            return 202, orjson.dumps({"status": "kept", "detail": f"The body moves no job. {problem}"})
        self._read_address(event, record, token, scope)
        self._compare_echo(event, record, token)
        await self._intake.publish(event, record, forward)
        return 200, b""  # The answer is empty, because a body would cost a second packet.

    def _read_address(self, event: ProviderEvent, record: Record | None, token: str, scope: Scope) -> None:
        """Note whose job a webhook is about, unless its URL names one. An echoed URL counts, because it is signed."""
        if event.job_id:
            return
        addresses = self._addresses[event.provider]
        url = (record and record.webhook_url) or f"{scope['path']}?{_query(scope)}"
        if token and addresses.token_in(url) != token:
            raise _mismatch()
        event.adoption = addresses.adoption(url, record)
        # No create of ours names a tenant's URL. An account-wide URL gets the webhooks of our creates too.
        event.foreign = bool(token) and self._adapters[event.provider].traits.webhooks == "per_job"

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
            raise _mismatch()
        if named:
            event.job_id, event.attempt = named
        event.echoed, event.foreign = named is not None, named is None


def _mismatch() -> Refusal:
    return Refusal(401, "url_mismatch", "The signed body was meant for another webhook URL.")


def _query(scope: Scope) -> str:
    return str(scope["query_string"], "utf-8", "replace")


def _as_received(scope: Scope, body: bytes) -> Webhook:
    headers = {
        name.decode(): value.decode()
        for name, value in scope["headers"]
        if name not in _OF_THIS_HOP and value.isascii()
    }
    return Webhook(_query(scope), headers, body)
