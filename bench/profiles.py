"""`--profile`: py-spy's samples of jobrelay's processes."""

import itertools
import re
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.processes import running
from bench.programs import tell

# py-spy cannot attach to an interpreter that has not come up yet.
ATTACH_SECONDS = 0.3


@contextmanager
def profiled(folder: Path | None, label: str, pids: Mapping[str, int]) -> Iterator[None]:
    """Writes a file of collapsed stacks for each process whose name starts with jobrelay."""
    ours = {name: pid for name, pid in pids.items() if name.startswith("jobrelay")}
    if folder is None or not ours:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    time.sleep(ATTACH_SECONDS)
    with ExitStack() as stack:
        spies = {}
        for name, pid in ours.items():
            stem = re.sub(r"\W+", "-", f"{label} {name}").strip("-")
            file = next(it for n in itertools.count(1) if not (it := folder.absolute() / f"{stem}.{n}.txt").exists())
            # Pausing the process for each sample would cost too much when every core is busy.
            command = ["py-spy", "record", "--format", "raw", "--nonblocking", "--subprocesses"]
            command += ["--pid", pid, "--output", file]
            spies[file] = stack.enter_context(running("py-spy", command, folder))
        yield
        for file, spy in spies.items():
            if spy.running:
                spy.process.send_signal(signal.SIGINT)
            spy.process.wait(30)
            tell(f"Wrote {file}" if file.exists() else str(spy.failure("wrote no profile")))
