"""Turns a provider's payload into a record in Kafka, for webhooks and polls alike.

The record's key is the provider's job id, so the events of one provider job share a partition and keep their order. A
payload too large for Kafka is stored before its record is sent, so the processor never reads a key whose object is
still being written. That key is a hash of the content, so a webhook and its retry can store it at the same time. Our
own URL tokens, and the webhook URLs of others' jobs, are scrubbed from the payload first.
"""

import hashlib
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec.structs import replace

from jobrelay.adapters import payloads
from jobrelay.adapters.addresses import Addresses, query_of
from jobrelay.adapters.base import Adapter
from jobrelay.adapters.types import AboutNoJob, Record, Unreadable
from jobrelay.kafka.producer import AsyncProducer
from jobrelay.kafka.topics import EVENTS, topic
from jobrelay.net.sealing import Webhook, WebhookSealer
from jobrelay.net.tokens import scrub
from jobrelay.schemas.names import forward_key, inbox_prefix
from jobrelay.schemas.observation import FORGOTTEN, SCHEMA_VERSION, Forward, Observation, ProviderEvent
from jobrelay.schemas.records import JobRow
from jobrelay.schemas.states import is_end
from jobrelay.settings import Settings
from jobrelay.storage.base import Store, one_chunk

# An event holds the payload and an escaped copy of its output. At worst that is three times this size, which is still
# under Kafka's limit of 1 MiB.
PAYLOAD_BYTES_MAX = 256 * 1024
# A job has any number of progress events, and each repeats its input and logs. Only a small one is kept whole.
WHOLE_PROGRESS_BYTES_MAX = 8 * 1024
# A webhook to forward shares that record too.
SEALED_CHARS_MAX = 96 * 1024

_encode = msgspec.json.Encoder().encode


def new_event(provider: str, source: Literal["webhook", "poll"]) -> ProviderEvent:
    return ProviderEvent(schema_version=SCHEMA_VERSION, provider=provider, source=source, received_at=datetime.now(UTC))


async def put_in_inbox(store: Store, provider: str, subject: str, payload: bytes) -> str:
    key = inbox_prefix(provider, subject) + hashlib.sha256(payload).hexdigest()
    await store.put(key, one_chunk(payload), "application/json")
    return key


def observation_of(adapter: Adapter, event: ProviderEvent, record: Record) -> Observation:
    """Return the part of a record that goes into the event.

    A webhook that is only a hint is trusted for nothing but the id. A big output stays in the stored payload, where the
    finalizer reads it.
    """
    seen, payload_key = record.observation, event.payload_key
    if event.source == "webhook" and adapter.traits.webhooks_are_hints:
        return Observation(seen.provider_job_id, seen.status, model=seen.model, partial=True)
    if payload_key and seen.output and len(seen.output) > PAYLOAD_BYTES_MAX // 4:
        return replace(seen, output=None, payload_key=payload_key)
    return seen


def worth_keeping(adapter: Adapter, record: Record, *, keep_inputs: bool) -> bytes:
    """Return the payload to log. A large one loses the input and logs that it only repeats.

    A progress event with a known status is cut until it fits in Kafka, so it never needs the store.
    """
    seen, whole = record.observation, record.payload
    has_ended = is_end(seen.state)
    if seen.status == FORGOTTEN:
        return whole
    if keep_inputs and len(whole) <= (PAYLOAD_BYTES_MAX if has_ended else WHOLE_PROGRESS_BYTES_MAX):
        return whole
    redacted = adapter.redact(whole)
    # Keep the provider's logs in the final event, which has all of them. Also keep them for a provider without a status
    # call, whose webhooks are the only source of live logs.
    if keep_inputs and (has_ended or not adapter.traits.can_read):
        with_logs = payloads.with_field_of(whole, "logs", redacted)
        if has_ended or len(with_logs) <= PAYLOAD_BYTES_MAX:
            return with_logs
    # A status that the adapter does not know may be an end, whose output a replay would need.
    if seen.state and not has_ended and len(redacted) > PAYLOAD_BYTES_MAX:
        return payloads.without_large_values(redacted, WHOLE_PROGRESS_BYTES_MAX)
    return redacted


class Intake:
    def __init__(self, settings: Settings, store: Store, adapters: Mapping[str, Adapter]) -> None:
        kafka = settings.kafka
        self._producer = AsyncProducer(kafka)
        self._topic = topic(kafka, EVENTS)
        self._keep_inputs = kafka.keep_inputs
        self._store = store
        self._adapters = adapters
        self._addresses = {name: Addresses(settings, it) for name, it in adapters.items()}
        self._sealer = WebhookSealer(settings)

    async def publish(self, event: ProviderEvent, record: Record, forward: Webhook | None = None) -> None:
        """Returns once the broker has the event, or raises `Unavailable`."""
        adapter, provider_job_id = self._adapters[event.provider], record.observation.provider_job_id
        if event.source == "poll" and adapter.account.forward_url:
            forward = self._lost_webhook(event.provider, record)
        if forward:
            event.forward = await self._sealed(event.provider, provider_job_id, forward)
        payload = worth_keeping(adapter, record, keep_inputs=self._keep_inputs)
        payload = scrub(self._addresses[event.provider].scrub(payload, record.observation.output))
        if len(payload) <= PAYLOAD_BYTES_MAX:
            event.payload = msgspec.Raw(payload)
        else:
            event.payload_key = await put_in_inbox(self._store, event.provider, provider_job_id, payload)
        event.observation = observation_of(adapter, event, record)
        await self._send(event, provider_job_id)

    async def publish_poll(self, job: JobRow, record: Record) -> None:
        event = new_event(job.provider, "poll")
        event.job_id, event.attempt = job.job_id, job.attempt
        await self.publish(event, record)

    async def publish_unreadable(
        self, event: ProviderEvent, payload: bytes, problem: Unreadable, forward: Webhook | None
    ) -> None:
        """Log a payload that the adapter cannot read, so that a replay can read it once the adapter is fixed."""
        event.problem, event.foreign = str(problem), isinstance(problem, AboutNoJob)
        if forward:
            event.forward = await self._sealed(event.provider, None, forward)
        payload = scrub(self._addresses[event.provider].scrub(payload, None))
        # An unreadable payload cannot be redacted, so it goes to the store when inputs must stay out of Kafka.
        if len(payload) <= PAYLOAD_BYTES_MAX // 2 and self._keep_inputs:
            event.payload_latin1 = payload.decode("latin-1")
        else:
            event.payload_key = await put_in_inbox(self._store, event.provider, event.job_id or "", payload)
        await self._send(event, event.job_id or "")

    def _lost_webhook(self, provider: str, record: Record) -> Webhook | None:
        """Make up the webhook of an end that a poll saw first, so that the old handler does not miss it."""
        seen, url = record.observation, record.webhook_url
        if not (url and is_end(seen.state) and self._addresses[provider].leads_here(url)) or seen.output_removed:
            return None
        headers = {"content-type": "application/json", "webhook-id": f"msg_{seen.provider_job_id}"}
        return Webhook(query_of(url), headers, record.payload)

    async def _sealed(self, provider: str, provider_job_id: str | None, webhook: Webhook) -> Forward:
        digest, sealed = self._sealer.digest(webhook), self._sealer.seal(webhook)
        subject = provider_job_id or digest
        if len(sealed) <= SEALED_CHARS_MAX and self._keep_inputs:
            return Forward(subject, digest, sealed)
        await self._store.put(forward_key(provider, subject, digest), one_chunk(sealed.encode()), "text/plain")
        return Forward(subject, digest)

    async def _send(self, event: ProviderEvent, provider_job_id: str) -> None:
        await self._producer.send(self._topic, f"{event.provider}:{provider_job_id}".encode(), _encode(event))

    async def close(self) -> None:
        await self._producer.close()
