"""`jobrelay sim`: a simulated Replicate in a process of its own."""

import json
import signal
from typing import TYPE_CHECKING, Annotated

import typer

from jobrelay.schemas.errors import JobrelayError

if TYPE_CHECKING:
    from jobrelay.sim.replicate import ReplicateSim

SETTINGS = """\
[providers.replicate]
kind = "replicate"
api_key = "{api_key}"
webhook_secret = "{webhook_secret}"
base_url = "{base_url}"
asset_hosts = ["127.0.0.1"]"""


def sim(
    port: Annotated[int, typer.Option(min=0, max=65535, help="Port on loopback; 0 takes a free one.")] = 0,
    seed: Annotated[int, typer.Option(help="Decides which jobs the faults strike.")] = 0,
    run_seconds: Annotated[float, typer.Option(min=0, help="How long a job runs.")] = 0.05,
    fault: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A fault, such as missing_webhook=0.2. May be repeated."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the address and keys as JSON.")] = False,
) -> None:
    """Run a simulated Replicate that costs nothing and fails on request."""
    # Imported here, so that other commands do not wait for them.
    import uvloop

    from jobrelay.sim.faults import Faults
    from jobrelay.sim.replicate import ReplicateSim

    faults = Faults()
    for option in fault or ():
        faults.update(_parse_fault(option))
    uvloop.run(_serve(ReplicateSim(faults, seed, port, run_seconds), as_json))


def _parse_fault(option: str) -> dict[str, object]:
    name, equals, value = option.partition("=")
    if not equals:
        raise JobrelayError(f"--fault takes NAME=VALUE, such as missing_webhook=0.2, not {option!r}.")
    try:
        return {name: json.loads(value)}
    except ValueError:
        # No fault takes text, so the check of its type will say what it does take.
        return {name: value}


async def _serve(simulator: "ReplicateSim", as_json: bool) -> None:
    import asyncio

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with simulator:
        access = {name: getattr(simulator, name) for name in ("url", "base_url", "api_key", "webhook_secret")}
        typer.echo(json.dumps(access) if as_json else SETTINGS.format(**access))
        await stop.wait()
