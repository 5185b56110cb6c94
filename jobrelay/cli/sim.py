"""`jobrelay sim`: a simulated provider in a process of its own."""

import json
import signal
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jobrelay.schemas.errors import JobrelayError

if TYPE_CHECKING:
    from jobrelay.sim.simulator import Simulator


def sim(
    kind: Annotated[
        str, typer.Argument(help="replicate, fal, runpod, openai, cog, file-cloud, or a preset such as gemini.")
    ] = "replicate",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Port on loopback; 0 takes a free one.")] = 0,
    seed: Annotated[int, typer.Option(help="Decides which jobs the faults strike.")] = 0,
    run_seconds: Annotated[float, typer.Option(min=0, help="How long a job runs.")] = 0.05,
    fault: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A fault, such as missing_webhook=0.2. May be repeated."),
    ] = None,
    webhook_url: Annotated[
        str | None, typer.Option(help="Where account-wide webhooks go, for openai and file-cloud.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the address and settings as JSON.")] = False,
) -> None:
    """Run a simulated provider that costs nothing and fails on request."""
    import uvloop

    from jobrelay.sim.catalog import SIMULATORS
    from jobrelay.sim.faults import Faults

    if kind not in SIMULATORS:
        raise JobrelayError(f"There is no simulator named {kind!r}. Choose from {', '.join(SIMULATORS)}.")
    if webhook_url and not SIMULATORS[kind].traits.account_webhooks:
        raise JobrelayError(f"{kind} has no account-wide webhooks, so it takes no --webhook-url.")
    faults = Faults()
    for option in fault or ():
        faults.update(_parse_fault(option))
    uvloop.run(_serve(kind, SIMULATORS[kind](faults, seed, port, run_seconds, webhook_url=webhook_url), as_json))


def _parse_fault(option: str) -> dict[str, object]:
    name, equals, value = option.partition("=")
    if not equals:
        raise JobrelayError(f"--fault takes NAME=VALUE, such as missing_webhook=0.2, not {option!r}.")
    try:
        return {name: json.loads(value)}
    except ValueError:
        # No fault takes text, so the check of its type will say what it does take.
        return {name: value}


async def _serve(name: str, simulator: "Simulator[Any]", as_json: bool) -> None:
    import asyncio

    from jobrelay.sim.toml import as_toml

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with simulator:
        account = simulator.account()
        block = [f"[providers.{name}]", *(f"{key} = {as_toml(value)}" for key, value in account.items())]
        typer.echo(json.dumps({"url": simulator.url, **account}) if as_json else "\n".join(block))
        await stop.wait()
