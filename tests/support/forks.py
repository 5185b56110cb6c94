"""Python programs as real processes, forked from a server that has already imported jobrelay.

A new interpreter spends over a second on imports. A fork skips that, and still has its own variables, folder,
output and exit code, and can be signalled.
"""

import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import jobrelay

_PACKAGE = Path(jobrelay.__file__).parent
_MODULES = sorted(
    ".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts)
    for file in _PACKAGE.rglob("*.py")
    if not file.name.startswith("__")
)
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([*_MODULES, "pytest"])  # A fork runs the script that started the tests again.
# An exit code can be read only once, and starting a process reads those of all the others.
_exit_codes = threading.Lock()


def warm_up():
    """Let the server do its imports in the background."""
    multiprocessing.forkserver.ensure_running()


class Fork:
    """Like `subprocess.Popen`, for `python -m MODULE ...` or `python SCRIPT ...`. Output is appended to files."""

    def __init__(self, command, env, cwd, stdout, stderr):
        self.args = [str(word) for word in command]
        self._process = _context.Process(target=_become, args=(self.args[1:], env, cwd, stdout, stderr), daemon=True)
        with _exit_codes:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _exit_codes:
            return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        if self.poll() is None and not multiprocessing.connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(command, env, cwd):
    """Like `subprocess.run`, with the output captured as text."""
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        code = Fork(command, env, cwd, stdout.name, stderr.name).wait()
        return subprocess.CompletedProcess(command, code, stdout.read(), stderr.read())


def _become(arguments, env, cwd, stdout, stderr):
    gc.freeze()  # A collection would copy every page that is shared with the server.
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in ((1, stdout), (2, stderr)):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), descriptor)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
