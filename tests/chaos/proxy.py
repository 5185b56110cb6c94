"""A loopback proxy that cuts and delays connections, and can catch one commit on its way."""

import asyncio
import itertools
from contextlib import contextmanager, suppress

from jobrelay.local.ports import LOOPBACK, free_port

END_TXN = 26


def is_kafka_commit(data):
    """A request is its length, then its API key."""
    return int.from_bytes(data[:4]) == len(data) - 4 and int.from_bytes(data[4:6]) == END_TXN


def is_postgres_commit(data):
    """It binds the prepared statement of that name."""
    return b"\0commit_" in data


class Proxy:
    """`targets` gives the ports behind it, which take turns."""

    def __init__(self, targets, port=None):
        self.port = port or free_port()
        self.delay_seconds = 0
        self.refusing = False
        self._targets = targets
        self._turns = itertools.count()
        self._writers = set()
        self._trap = None
        self._is_cut_off = None

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, LOOPBACK, self.port, backlog=4096, limit=2**20)
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        self.cut()

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    @contextmanager
    def partitioning(self, is_cut_off):
        """Hold all bytes, with no reset, to and from the client ports for which `is_cut_off` is true."""
        self._is_cut_off = is_cut_off
        try:
            yield
        finally:
            self._is_cut_off = None

    async def catch(self, matches, hold_seconds):
        """Hold the next such request, cut its client off, and deliver it all the same. Returns once it is delivered."""
        delivered = asyncio.Event()
        self._trap = matches, hold_seconds, delivered
        try:
            await delivered.wait()
        finally:
            self._trap = None

    async def _connect(self, client_reader, client):
        ports = [] if self.refusing else self._targets()
        turn = next(self._turns) % max(len(ports), 1)
        for port in ports[turn:] + ports[:turn]:
            with suppress(OSError):
                server_reader, server = await asyncio.open_connection(LOOPBACK, port, limit=2**20)
                break
        else:
            return client.transport.abort()
        self._writers |= {client, server}
        try:
            port = (client.get_extra_info("peername") or (None, None))[1]
            await asyncio.gather(
                self._pass(client_reader, server, client, port), self._pass(server_reader, client, None, port)
            )
        finally:
            self._writers -= {client, server}

    async def _pass(self, reader, writer, client, client_port):
        """`client` is given for the direction that carries requests."""
        with suppress(OSError, RuntimeError):  # uvloop raises the second for a write after a cut.
            while data := await reader.read(2**18):
                while self._is_cut_off and self._is_cut_off(client_port):
                    await asyncio.sleep(0.1)
                if client and self._trap and self._trap[0](data):
                    (_, seconds, delivered), self._trap = self._trap, None
                    await asyncio.sleep(seconds)
                    client.transport.abort()
                    delivered.set()
                    writer.write(data)
                    await asyncio.sleep(0.5)  # Time for the server to act, before it sees the connection close.
                    break
                if self.delay_seconds:
                    await asyncio.sleep(self.delay_seconds)
                writer.write(data)
                await writer.drain()
        writer.close()
