"""One worker process of `serve --workers`. It stops by itself if its supervisor dies.

The supervisor passes it two file descriptors: a pipe for settings and heartbeats, and the listening socket.
"""

import asyncio
import os
import shutil
import signal
import socket
import sys
from collections.abc import Collection
from contextlib import suppress
from multiprocessing.connection import Connection

from jobrelay.runtime import loops
from jobrelay.schemas.errors import JobrelayError
from jobrelay.server.process import Process, run_to_end
from jobrelay.server.supervisor import BEAT_SECONDS, METRICS_VARIABLE, STOP_SIGNALS
from jobrelay.settings import Settings
from jobrelay.telemetry.logs import start_logging


async def _work(settings: Settings, roles: Collection[str], listener: socket.socket, parent: Connection) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def beat() -> None:
        """Send a heartbeat, unless a loop is stuck. The first one tells the supervisor that this worker is ready."""
        if not loops.stuck():
            with suppress(OSError):
                os.write(parent.fileno(), b".")
        loop.call_later(BEAT_SECONDS, beat)

    def orphaned() -> None:
        loop.remove_reader(parent.fileno())
        stop.set()

    # A service manager may signal both this worker and its parent, so a second signal does not force an exit here.
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, stop.set)
    os.set_blocking(parent.fileno(), False)
    # The parent sends nothing more, so the pipe becomes readable only when the parent dies.
    loop.add_reader(parent.fileno(), orphaned)
    async with Process(settings, roles) as process:
        await process.run(listener, stop, beat)


def main(channel: int, listener: int) -> None:
    for descriptor in (channel, listener):
        os.set_inheritable(descriptor, False)
    parent = Connection(channel)
    settings, roles = parent.recv()
    start_logging(settings)
    try:
        run_to_end(_work(settings, roles, socket.socket(fileno=listener), parent))
    except JobrelayError as error:
        sys.exit(f"Error: {error}")
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # A late signal would make a clean exit look like a crash.
        if parent.poll():  # The parent was killed, and could not remove the metrics folder.
            shutil.rmtree(os.environ[METRICS_VARIABLE], ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
