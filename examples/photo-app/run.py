"""Runs a simulated Replicate, jobrelay and the built app, until Ctrl-C. `make photo-app` builds it and calls this."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from jobrelay.local.ports import free_port

HERE = Path(__file__).parent
JOBRELAY = [sys.executable, "-m", "jobrelay"]


def start(stack, command, variables, **options):
    """Each has a session of its own, so that Ctrl-C stops them in order, through `stack`."""
    process = subprocess.Popen(command, env=variables, cwd=HERE, start_new_session=True, **options)
    stack.enter_context(process)
    stack.callback(process.terminate)
    return process


def main(stack, port, data):
    # The settings of another installation must not reach this one, or a real provider could be billed.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("JOBRELAY_", "REPLICATE_"))}

    simulator = start(stack, [*JOBRELAY, "sim", "--json", "--run-seconds", "7"], variables, stdout=subprocess.PIPE)
    account = json.loads(simulator.stdout.readline())
    del account["url"]
    settings = {
        f"JOBRELAY_PROVIDERS__REPLICATE__{name.upper()}": ",".join(value) if isinstance(value, list) else value
        for name, value in account.items()
    }

    relay_port = free_port()
    url = f"http://127.0.0.1:{relay_port}"
    (data / "env").unlink(missing_ok=True)  # `jobrelay dev` writes this file once it is ready.
    command = [*JOBRELAY, "dev", "--port", str(relay_port), "--dir", data]
    relay = start(stack, command, variables | settings | {"JOBRELAY_PUBLIC_URL": url})
    while not (data / "env").exists():
        if relay.poll() is not None:
            return relay.returncode
        time.sleep(0.1)

    variables |= {
        "JOBRELAY_URL": url,
        "JOBRELAY_API_KEY": (data / "api_key").read_text(),
        "APP_URL": f"http://127.0.0.1:{port}",
        "ACCOUNTS_FILE": str(data / "accounts.json"),
        "NEXT_TELEMETRY_DISABLED": "1",
    }
    command = ["node_modules/.bin/next", "start", "--hostname", "127.0.0.1", "--port", str(port)]
    return start(stack, command, variables).wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=3000)
    parser.add_argument("--dir", type=Path, default=HERE / ".jobrelay", help="Where the data lasts.")
    arguments = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())
    with ExitStack() as stack:
        sys.exit(main(stack, arguments.port, arguments.dir.absolute()))
