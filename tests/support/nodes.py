"""jobrelay processes for tests: inside the test's loop, or as a real `jobrelay serve`."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from jobrelay.local.ports import free_port
from jobrelay.server.process import Process, bind
from tests.support.forks import Fork
from tests.support.waiting import eventually

JOBRELAY = [sys.executable, "-m", "jobrelay"]
# The installed command, for a test that needs a new interpreter and not a fork.
INSTALLED = [str(Path(sys.executable).with_name("jobrelay"))]


def clean_environment():
    """Without `PYTHONUNBUFFERED`, which images often set, a command that forgets to flush is noticed."""
    left_out = ("JOBRELAY_", "REPLICATE_", "PYTHONUNBUFFERED")
    return {name: value for name, value in os.environ.items() if not name.startswith(left_out)}


class InlineNode:
    async def start(self, settings, roles, port):
        settings, listener = bind(settings, port)
        self.url = settings.local_url
        self._stop, ready = asyncio.Event(), asyncio.Event()

        async def run():
            async with Process(settings, roles) as self.process:
                await self.process.run(listener, self._stop, ready.set)

        self.task = asyncio.create_task(run())
        await eventually(lambda: ready.is_set() or self.task.done())
        if self.task.done():
            listener.close()
            self.task.result()
        return self

    async def stop(self):
        self._stop.set()
        await self.task


class SpawnedNode:
    def __init__(self, variables, roles, port, log, command=JOBRELAY):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.variables = variables
        self.roles = roles
        self.log = log
        self.command = command
        self.child = None

    def launch(self):
        command = [*self.command, "serve", "--port", str(self.port), "--roles", ",".join(self.roles)]
        options = {"env": clean_environment() | self.variables, "cwd": self.log.parent}
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            if command[0] == sys.executable and command[1] != "-c":
                self.child = Fork(command, stdout=self.log, stderr=self.log, **options)
            else:
                self.child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)

    async def start(self):
        await asyncio.to_thread(self.launch)
        await eventually(lambda: b"Listening on" in self.log.read_bytes()[self._log_start :] or not self.running, 60)
        assert b"Listening on" in self.log.read_bytes()[self._log_start :], self.log.read_text()
        return self

    @property
    def running(self):
        return self.child.poll() is None

    @property
    def usage(self):
        return psutil.Process(self.child.pid)

    def kill(self):
        self.child.kill()
        self.child.wait()

    def pause(self):
        self.child.send_signal(signal.SIGSTOP)

    def resume(self):
        self.child.send_signal(signal.SIGCONT)

    async def exit_within(self, seconds):
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self.child.wait, seconds)

    async def terminate(self):
        self.child.terminate()
        return await asyncio.to_thread(self.child.wait)

    async def stop(self):
        if self.child:
            self.kill()


def tampered(*orders):
    """The command for a process that `tests/chaos/tampered.py` changes."""
    return [sys.executable, str(Path(__file__).parents[1] / "chaos" / "tampered.py"), ";".join(orders)]
