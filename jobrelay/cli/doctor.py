"""`jobrelay doctor`."""

import typer

from jobrelay.cli.options import Config, Json


def doctor(config: Config = None, as_json: Json = False) -> None:
    """Check the settings, servers, provider keys, public URL and clock. Exits with 1 if any fails.

    It pays for nothing, and changes no job, topic or table.
    """
    from jobrelay.cli.output import print_json, print_table
    from jobrelay.cli.setup import settings_for_command
    from jobrelay.operations.doctor.examination import examine_from

    findings = examine_from(lambda: settings_for_command(config))
    if as_json:
        print_json(findings)
    else:
        rows = []
        for finding in findings:
            first, *rest = finding.detail.splitlines()
            rows.append(
                (finding.status.upper() if finding.status == "failed" else finding.status, finding.check, first)
            )
            rows += [("", "", line) for line in rest + ([f"Fix: {finding.fix}"] if finding.fix else [])]
        print_table((), rows)
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(1)
