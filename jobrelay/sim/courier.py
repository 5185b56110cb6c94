"""Delivers webhooks, with retries and under the delivery faults."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import aiohttp

from jobrelay.sim.dice import Dice
from jobrelay.sim.schedule import Schedule
from jobrelay.sim.signing import new_message_id

# Exponential like a real provider's, but over in three seconds rather than a minute.
RETRY_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)

Delivery = tuple[str, str, int | None]


@dataclass(frozen=True, slots=True)
class Message:
    job_id: str
    status: str
    url: str
    body: bytes
    terminal: bool = False
    id: str = field(default_factory=new_message_id)


class Courier:
    def __init__(self, dice: Dice, schedule: Schedule, sign: Callable[[str, bytes], dict[str, str]]) -> None:
        self.deliveries: list[Delivery] = []
        self.first_terminal_at: dict[str, float] = {}
        self._dice = dice
        self._schedule = schedule
        self._sign = sign
        self._session = aiohttp.ClientSession(
            # Idle connections go before a receiver drops them, which would lose a webhook unasked.
            connector=aiohttp.TCPConnector(limit=256, keepalive_timeout=2),
            # No total: waiting for a free connection is not the receiver's fault.
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=30),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    def dispatch(
        self, message: Message, occasion: str, followers: Callable[[], Sequence[Message]] = tuple
    ) -> asyncio.Task[None] | None:
        """Send a message and then its followers. Return the task of the first attempts, if they start now."""
        if self._dice.strikes("missing_webhook", occasion):
            return None
        copies = 2 if self._dice.strikes("duplicate_webhook", occasion) else 1
        messages = [*[message] * copies, *followers()]

        def start() -> asyncio.Task[None]:
            return self._schedule.spawn(self._send_in_order(messages))

        if self._dice.strikes("late_webhook", occasion):
            self._schedule.after(self._dice.faults.late_seconds, start)
            return None
        return start()

    async def attempt(self, message: Message) -> int | None:
        """Post once. Return the receiver's status, or None if it gave none."""
        if message.terminal:
            self.first_terminal_at.setdefault(message.job_id, time.time())
        headers = self._sign(message.id, message.body)
        try:
            async with self._session.post(
                message.url, data=message.body, headers=headers, allow_redirects=False
            ) as response:
                await response.read()
                status: int | None = response.status
        except aiohttp.ClientError:
            status = None
        self.deliveries.append((message.job_id, message.status, status))
        return status

    async def close(self) -> None:
        await self._session.close()

    async def _send_in_order(self, messages: list[Message]) -> None:
        for message in messages:
            if _failed(await self.attempt(message)) and message.terminal:
                self._schedule.spawn(self._retry(message))

    async def _retry(self, message: Message) -> None:
        for seconds in RETRY_SECONDS:
            await asyncio.sleep(seconds)
            if not _failed(await self.attempt(message)):
                return


def _failed(status: int | None) -> bool:
    return status is None or status >= 400
