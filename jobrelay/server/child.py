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
from jobrelay.server.reloading import Reload
from jobrelay.server.supervisor import BEAT_SECONDS, METRICS_VARIABLE, STOP_SIGNALS
from jobrelay.telemetry.logs import start_logging


def _receive(parent: Connection) -> Reload | None:
    """Return the parent's next message, or None if the parent has died."""
    os.set_blocking(parent.fileno(), True)
    try:
        reload: Reload = parent.recv()
    except (EOFError, OSError):
        return None
    finally:
        os.set_blocking(parent.fileno(), False)
    return reload


async def _work(first: Reload, roles: Collection[str], listener: socket.socket, parent: Connection) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def beat() -> None:
        """Send a heartbeat, unless a loop is stuck. The first one tells the supervisor that this worker is ready."""
        if not loops.stuck():
            with suppress(OSError):
                os.write(parent.fileno(), b".")
        loop.call_later(BEAT_SECONDS, beat)

    def hear() -> None:
        if (reload := _receive(parent)) is None:
            loop.remove_reader(parent.fileno())
            stop.set()
        elif not stop.is_set():
            start_logging(reload.settings)
            process.reload(reload)

    # A service manager may signal both this worker and its parent, so a second signal does not force an exit here.
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, stop.set)
    os.set_blocking(parent.fileno(), False)
    loop.add_reader(parent.fileno(), hear)
    first.report()
    async with Process(first.settings, roles) as process:
        await process.run(listener, stop, beat)


def main(channel: int, listener: int) -> None:
    for descriptor in (channel, listener):
        os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The parent reads the settings for all.
    parent = Connection(channel)
    first, roles = parent.recv()
    start_logging(first.settings)
    try:
        run_to_end(_work(first, roles, socket.socket(fileno=listener), parent))
    except JobrelayError as error:
        sys.exit(f"Error: {error}")
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # A late signal would make a clean exit look like a crash.
        while parent.poll():
            if _receive(parent) is None:  # The parent was killed, and could not remove the metrics folder.
                shutil.rmtree(os.environ[METRICS_VARIABLE], ignore_errors=True)
                break


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
