"""`python -m bench [ROW ...]`"""

import importlib
import os
import platform
import shutil
import signal
import sys
import time
import traceback

from bench.checks import Failed
from bench.options import parse_options
from bench.rig import open_rig
from jobrelay.schemas.errors import JobrelayError


def main() -> None:
    options = parse_options()
    if options.profile and not shutil.which("py-spy"):
        sys.exit("--profile needs py-spy on PATH: pip install py-spy")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit("Stopped."))  # Unwinding is what stops the servers.
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    print(f"Scale {options.scale:g}, repeats {options.repeats}")
    layout = " / ".join(",".join(roles) for roles in options.layout)
    print(f"jobrelay runs `serve --workers {options.workers}` as {layout}", flush=True)
    failed = []
    with open_rig(options) as rig:
        for name in options.rows:
            row, began = importlib.import_module(f"bench.rows.{name.replace('-', '_')}"), time.monotonic()
            print(f"\n== {name}: {row.__doc__.splitlines()[0]}", flush=True)
            try:
                row.run(rig)
            except Exception as error:  # The other rows' figures are still worth having.
                print(f"FAILED: {error if isinstance(error, Failed | JobrelayError) else traceback.format_exc()}")
                failed.append(name)
            print(f"\n({time.monotonic() - began:.0f} s)", flush=True)
    if failed:
        sys.exit(f"Failed rows: {', '.join(failed)}")


if __name__ == "__main__":
    main()
