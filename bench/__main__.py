"""`python -m bench [row ...]`"""

import importlib
import os
import platform
import sys
import tempfile
from pathlib import Path

import uvloop

from jobrelay.local.servers import LocalServers
from tests.support.relay import Cluster

ROWS = ("throughput", "latency")


def main(rows):
    if unknown := set(rows) - set(ROWS):
        sys.exit(f"No such row: {', '.join(unknown)}. The rows are: {', '.join(ROWS)}.")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}", flush=True)
    with tempfile.TemporaryDirectory(prefix="jobrelay-bench-") as folder, LocalServers(Path(folder)) as servers:
        for row in rows or ROWS:
            uvloop.run(importlib.import_module(f"bench.{row}").run(Cluster(servers)))


main(sys.argv[1:])
