"""`jobrelay conformance`."""

from typing import Annotated

import typer


def conformance(
    subject: Annotated[
        str, typer.Argument(help="MODULE:CLASS of a simulator, or a built-in such as fal, openai-batch or runway.")
    ],
    wait_seconds: Annotated[float, typer.Option(min=1, help="How long a check waits for each step.")] = 30,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each check.")] = False,
) -> None:
    """Check an adapter against its provider's simulator, on local servers. Exits with 1 if a check fails."""
    from collections import Counter

    from jobrelay.cli.output import print_json, print_table, tell
    from jobrelay.conformance.run import run_suite
    from jobrelay.conformance.subjects import find_subject

    results = run_suite(find_subject(subject), wait_seconds, tell)
    if as_json:
        print_json(results)
    else:
        print_table(("check", "outcome", "detail"), [(it.check, it.outcome, it.detail) for it in results])
    count = Counter(result.outcome for result in results)
    tell(f"{count['passed']} passed, {count['failed']} failed, {count['not_applicable']} not applicable.")
    if count["failed"]:
        raise typer.Exit(1)
