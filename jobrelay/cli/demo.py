"""`jobrelay demo`."""

from typing import Annotated

import typer


def demo(
    jobs: Annotated[int, typer.Option(min=1, help="How many jobs to run.")] = 300,
    seed: Annotated[int, typer.Option(help="Decides which jobs the faults strike.")] = 0,
    keep: Annotated[
        bool, typer.Option("--keep", help="Keep running afterwards, and print a link to the console.")
    ] = False,
) -> None:
    """Run jobs through simulated faults and an outage, then audit the promises. Exits with 1 if one broke."""
    from jobrelay.cli.demo_run import run_demo

    if not run_demo(jobs, seed, keep):
        raise typer.Exit(1)
