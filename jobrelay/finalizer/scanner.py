"""The scan hook: a command that reads a file on standard input. Exit 0 passes it, 1 refuses it, as ClamAV does."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from jobrelay.finalizer.problems import FileRefused
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.text import clean_message
from jobrelay.settings import FileSettings

VERDICT_CHARS_MAX = 300
# The scanner parses hostile files, so it gets none of our secrets.
_VARIABLES = ("PATH", "HOME", "LANG", "TMPDIR")


async def scanned(chunks: AsyncIterator[bytes], files: FileSettings) -> AsyncGenerator[bytes]:
    """Yield the same chunks, and raise before the end unless the file passes. A refused file is thus never stored."""
    environment = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    try:
        scanner = await asyncio.create_subprocess_exec(
            *files.scan_command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment
        )
    except OSError as error:
        raise Unavailable("The scanner cannot start", f"{files.scan_command[0]}: {error.strerror}") from None
    if scanner.stdin is None or scanner.stdout is None:
        raise RuntimeError("the scanner has no pipes")
    verdict = asyncio.create_task(_last_words(scanner.stdout))
    try:
        async for chunk in chunks:
            # A scanner may decide before it has read everything.
            if not scanner.stdin.is_closing():
                with suppress(ConnectionError):
                    scanner.stdin.write(chunk)
                    await asyncio.wait_for(scanner.stdin.drain(), files.scan_timeout_seconds)
            yield chunk
        scanner.stdin.close()
        async with asyncio.timeout(files.scan_timeout_seconds):
            code, said = await scanner.wait(), await verdict
    except TimeoutError:
        raise Unavailable("The scanner did not answer within files.scan_timeout_seconds") from None
    finally:
        verdict.cancel()
        if scanner.returncode is None:
            scanner.kill()
    if code == 1:
        raise FileRefused(f"The scanner refused a file: {said or 'it gave no reason'}")
    if code != 0:
        raise Unavailable("The scanner failed", f"exit code {code}. {said}")


async def _last_words(output: asyncio.StreamReader) -> str:
    tail = b""
    while block := await output.read(65_536):
        tail = (tail + block)[-VERDICT_CHARS_MAX:]
    return clean_message(tail.decode(errors="replace").strip())
