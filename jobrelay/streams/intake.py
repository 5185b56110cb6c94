"""How a provider's payload becomes a record in Kafka, for webhooks and polls alike."""

import hashlib
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec.structs import replace

from jobrelay.adapters.base import Record, Unreadable
from jobrelay.kafka.producer import AsyncProducer
from jobrelay.kafka.topics import EVENTS, topic
from jobrelay.runtime.tokens import scrub
from jobrelay.schemas.observation import SCHEMA_VERSION, ProviderEvent
from jobrelay.schemas.records import JobRow
from jobrelay.schemas.settings import KafkaSettings
from jobrelay.storage.base import Store, one_chunk

# An event holds the payload and, escaped, its output: at worst three times this, and so under Kafka's 1 MiB.
PAYLOAD_BYTES_MAX = 256 * 1024

_encode = msgspec.json.Encoder().encode


def new_event(provider: str, source: Literal["webhook", "poll"]) -> ProviderEvent:
    return ProviderEvent(schema_version=SCHEMA_VERSION, provider=provider, source=source, received_at=datetime.now(UTC))


class Intake:
    def __init__(self, kafka: KafkaSettings, store: Store) -> None:
        self._producer = AsyncProducer(kafka)
        self._topic = topic(kafka, EVENTS)
        self._store = store

    async def publish(self, event: ProviderEvent, record: Record) -> None:
        """Returns once the broker has the event, or raises `Unavailable`."""
        event.observation = seen = record.observation
        payload = scrub(record.payload)
        if len(payload) <= PAYLOAD_BYTES_MAX:
            event.payload = msgspec.Raw(payload)
        else:
            event.payload_key = await self._put_in_inbox(payload)
            if seen.output and len(seen.output) > PAYLOAD_BYTES_MAX // 4:
                event.observation = replace(seen, output=None, payload_key=event.payload_key)
        await self._send(event, seen.provider_job_id)

    async def publish_poll(self, job: JobRow, record: Record) -> None:
        event = new_event(job.provider, "poll")
        event.job_id, event.attempt = job.job_id, job.attempt
        await self.publish(event, record)

    async def publish_unreadable(self, event: ProviderEvent, payload: bytes, problem: Unreadable) -> None:
        """A mended adapter may be able to read it later."""
        event.problem = str(problem)
        payload = scrub(payload)
        if len(payload) <= PAYLOAD_BYTES_MAX:
            event.payload_bytes = payload
        else:
            event.payload_key = await self._put_in_inbox(payload)
        await self._send(event, event.job_id or "")

    async def _put_in_inbox(self, payload: bytes) -> str:
        key = f"inbox/{hashlib.sha256(payload).hexdigest()}"
        await self._store.put(key, one_chunk(payload), "application/json")
        return key

    async def _send(self, event: ProviderEvent, provider_job_id: str) -> None:
        await self._producer.send(self._topic, f"{event.provider}:{provider_job_id}".encode(), _encode(event))

    async def close(self) -> None:
        await self._producer.close()
