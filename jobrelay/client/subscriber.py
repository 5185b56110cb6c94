"""A completion subscriber with the Kafka settings that "exactly once" rests on."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import msgspec

from jobrelay.schemas.errors import JobrelayError, SettingsError
from jobrelay.schemas.events import Completion

if TYPE_CHECKING:
    from confluent_kafka import KafkaError, Message

POLL_SECONDS = 0.5
_decode = msgspec.json.Decoder(Completion).decode


class Subscriber:
    """Iterate over it, with `for` or `async for`. An event counts as handled when the next one is asked for.

    So after a crash the last events come again. Their `id` is stable, for a handler to skip them by.
    `security` takes the TLS and SASL settings of `[kafka]` by their names, such as `username` and `ca_file`.
    Given none, it reads them from the `JOBRELAY_KAFKA__` variables. `kafka` takes any other librdkafka option.
    """

    def __init__(
        self,
        bootstrap_servers: str,
        group: str,
        topic: str = "jobrelay.completions",
        kafka: Mapping[str, Any] | None = None,
        **security: Any,
    ) -> None:
        try:
            from confluent_kafka import Consumer, KafkaException

            from jobrelay.schemas.kafka_security import KEEP_ALIVE, read_security
            from jobrelay.schemas.kafka_tokens import lasting_refusal, note_login, token_options
        except ModuleNotFoundError as error:
            raise JobrelayError(
                f"Subscriber needs the client's `kafka` extra, and {error.name} is missing. "
                "Install the client again, with [kafka] after its name or path."
            ) from None

        self._refusals: list[str] = []
        refusals, login = self._refusals, read_security(security, os.environ)

        def note(error: "KafkaError") -> None:
            """Keep a login error. librdkafka retries a wrong password forever, and reports it only here."""
            if refusal := lasting_refusal(login, error.str()):
                refusals.append(refusal)

        defaults = {
            **KEEP_ALIVE,
            **login.librdkafka_options(),
            **token_options(login),
            "auto.offset.reset": "earliest",
            "auto.commit.interval.ms": 1000,
            "enable.metrics.push": False,
            "error_cb": note,
        }
        required = {
            "bootstrap.servers": bootstrap_servers,
            "group.id": group,
            "isolation.level": "read_committed",  # Any other level also shows events that were aborted.
            "enable.auto.offset.store": False,
        }
        try:
            self._consumer = Consumer({**defaults, **(kafka or {}), **required})
        except KafkaException as error:
            raise SettingsError(f"Cannot read completions: {error.args[0].str()}") from None
        self._consumer.subscribe([topic], on_assign=lambda *_: note_login(login))
        self._poller = ThreadPoolExecutor(1)

    def __iter__(self) -> Iterator[Completion]:
        while True:
            if (message := self._poll(POLL_SECONDS)) is not None:
                yield _decode(message.value() or b"")
                self._handled(message)

    async def __aiter__(self) -> AsyncIterator[Completion]:
        loop = asyncio.get_running_loop()
        while True:
            if (message := await loop.run_in_executor(self._poller, self._poll, POLL_SECONDS)) is not None:
                yield _decode(message.value() or b"")
                self._handled(message)

    def _poll(self, seconds: float) -> "Message | None":
        message = self._consumer.poll(seconds)
        if message is None and self._refusals:
            refusal = self._refusals[-1]
            self._refusals.clear()
            raise SettingsError(f"Cannot read completions: {refusal}")
        error = message.error() if message is not None else None
        if error is None:
            return message
        if error.fatal() or "TOPIC" in error.name() or "AUTH" in error.name():
            raise JobrelayError(f"Cannot read completions: {error.str()}")
        return None

    def _handled(self, message: "Message") -> None:
        from confluent_kafka import KafkaException

        with suppress(KafkaException):  # The partition has moved to another member, which reads the event again.
            self._consumer.store_offsets(message)

    def close(self) -> None:
        """Commit what was handled, and leave the group."""
        self._poller.shutdown()
        self._consumer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
