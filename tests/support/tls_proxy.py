"""A load balancer on loopback: one lasting address, with TLS if it is given an authority, before one process."""

import asyncio
import ssl
from collections import Counter
from contextlib import suppress

from jobrelay.local.ports import LOOPBACK


class TlsProxy:
    def __init__(self, target_port, authority=None):
        self.target_port = target_port
        self.open_connections = Counter()
        self._relays = set()
        self._context = None
        if authority:
            self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._context.load_cert_chain(*authority.issue("front-door"))

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, LOOPBACK, 0, ssl=self._context)
        self.url = f"{'https' if self._context else 'http'}://{LOOPBACK}:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    async def _relay(self, reader, writer):
        port, task = self.target_port, asyncio.current_task()
        self._relays.add(task)
        self.open_connections[port] += 1
        try:
            with suppress(OSError, asyncio.CancelledError):
                inner_reader, inner_writer = await asyncio.open_connection(LOOPBACK, port)
                await asyncio.gather(_copy(reader, inner_writer), _copy(inner_reader, writer))
        finally:
            writer.close()
            self.open_connections[port] -= 1
            self._relays.discard(task)


async def _copy(reader, writer):
    try:
        with suppress(OSError, RuntimeError):  # uvloop raises the second for a write after the close.
            while chunk := await reader.read(65536):
                writer.write(chunk)
                await writer.drain()
    finally:
        writer.close()
