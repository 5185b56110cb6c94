"""Gives aiokafka the same tokens as librdkafka."""

import asyncio

from aiokafka.abc import AbstractTokenProvider  # type: ignore[import-untyped]
from aiokafka.errors import KafkaConnectionError  # type: ignore[import-untyped]

from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.kafka_security import KafkaSecurity
from jobrelay.schemas.kafka_tokens import tokens_for


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """aiokafka cannot renew a session. The broker closes an expired one, and aiokafka connects again."""

    def __init__(self, security: KafkaSecurity) -> None:
        self._security = security

    async def token(self) -> str:
        try:
            return (await asyncio.to_thread(tokens_for(self._security).current))[0]
        except JobrelayError as error:
            raise KafkaConnectionError(str(error)) from None  # Any other error would end aiokafka's own tasks.

    def extensions(self) -> dict[str, str]:
        return self._security.extensions
