"""Delivers webhooks, with retries and under the delivery faults."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import aiohttp

from jobrelay.sim.dice import Dice
from jobrelay.sim.schedule import Schedule
from jobrelay.sim.signing import STRANGERS_SECRET, new_message_id

# Retries back off as a real provider's do, but end after three seconds.
RETRY_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)

STALE_SECONDS = 3600

Delivery = tuple[str, str, int | None]
Forgery = Literal["unsigned", "wrong_key", "stale", "altered_body"]


@dataclass(frozen=True, slots=True)
class Message:
    job_id: str
    status: str
    url: str
    body: bytes
    terminal: bool = False
    id: str = field(default_factory=new_message_id)
    made_at: float = field(default_factory=time.time)


class Sender:
    def __init__(
        self,
        dice: Dice,
        schedule: Schedule,
        sign: Callable[[Message, int, str], dict[str, str]],
        retries: Callable[[int | None, int], bool],
        secret: str,
    ) -> None:
        self.deliveries: list[Delivery] = []
        self.first_terminal_at: dict[str, float] = {}
        self._dice = dice
        self._schedule = schedule
        self._sign = sign
        self._retries = retries
        self._secret = secret
        self._opened: aiohttp.ClientSession | None = None

    @property
    def _session(self) -> aiohttp.ClientSession:
        # The session is opened on first use, since it needs a running event loop.
        self._opened = self._opened or aiohttp.ClientSession(
            # We close idle connections before the receiver does, since that race would lose a webhook.
            connector=aiohttp.TCPConnector(limit=256, keepalive_timeout=2),
            # There is no total timeout, since it would count the wait for a free connection.
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=30),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self._opened

    def dispatch(
        self, message: Message, occasion: str, followers: Callable[[], Sequence[Message]] = tuple
    ) -> list[asyncio.Task[None]]:
        """Send a message and then its followers. Return the task of the first attempts, if they start now."""
        if self._dice.strikes("missing_webhook", occasion):
            return []
        copies = 2 if self._dice.strikes("duplicate_webhook", occasion) else 1
        messages = [*[message] * copies, *followers()]

        def start() -> asyncio.Task[None]:
            return self._schedule.spawn(self._send_in_order(messages))

        if self._dice.strikes("late_webhook", occasion):
            self._schedule.after(self._dice.faults.late_seconds, start)
            return []
        return [start()]

    def headers(self, message: Message, timestamp: float | None = None, secret: str | None = None) -> dict[str, str]:
        if timestamp is None:
            timestamp = message.made_at if self._dice.faults.retry_keeps_timestamp else time.time()
        return {"content-type": "application/json", **self._sign(message, int(timestamp), secret or self._secret)}

    async def attempt(self, message: Message, forgery: Forgery | None = None) -> int | None:
        """Post once. Return the receiver's status, or None if it gave none."""
        if message.terminal and not forgery:
            self.first_terminal_at.setdefault(message.job_id, time.time())
        headers, body = self._request(message, forgery)
        try:
            async with self._session.post(message.url, data=body, headers=headers, allow_redirects=False) as response:
                await response.read()
                status: int | None = response.status
        except aiohttp.ClientError:
            status = None
        self.deliveries.append((message.job_id, message.status, status))
        return status

    async def close(self) -> None:
        if self._opened:
            await self._opened.close()

    def _request(self, message: Message, forgery: Forgery | None) -> tuple[dict[str, str], bytes]:
        match forgery:
            case None:
                return self.headers(message), message.body
            case "unsigned":
                return {"content-type": "application/json"}, message.body
            case "wrong_key":
                return self.headers(message, secret=STRANGERS_SECRET), message.body
            case "stale":
                return self.headers(message, time.time() - STALE_SECONDS), message.body
            case "altered_body":
                return self.headers(message), message.body[:-1] + b',"altered":true}'

    async def _send_in_order(self, messages: list[Message]) -> None:
        for message in messages:
            if self._retries(await self.attempt(message), 1) and message.terminal:
                self._schedule.spawn(self._retry(message))

    async def _retry(self, message: Message) -> None:
        for tries, seconds in enumerate(RETRY_SECONDS, 2):
            await asyncio.sleep(seconds)
            if not self._retries(await self.attempt(message), tries):
                return
