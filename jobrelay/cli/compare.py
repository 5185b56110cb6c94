"""`jobrelay compare`."""

from typing import TYPE_CHECKING, Annotated

import typer

from jobrelay.cli.options import Json, Tenant, parse_time
from jobrelay.schemas.thresholds import DEFAULTS, Thresholds

if TYPE_CHECKING:
    from jobrelay.schemas.comparisons import Arm, Comparison


def compare(
    route: Annotated[
        str | None, typer.Option(help="Only this route. Default: each that has something to compare.")
    ] = None,
    since: Annotated[str, typer.Option(metavar="TIME", help="Only jobs made since a time, or an age.")] = "1d",
    tenant: Tenant = None,
    jobs_min: Annotated[
        int, typer.Option(min=1, help="Ended jobs that a canary or a shadow needs.")
    ] = DEFAULTS.jobs_min,
    agreement_min: Annotated[
        float, typer.Option(min=0, max=1, help="Share of shadow pairs that must agree.")
    ] = DEFAULTS.agreement_min,
    failure_gap_max: Annotated[
        float, typer.Option(min=0, max=1, help="How much higher a failure rate may be.")
    ] = DEFAULTS.failure_gap_max,
    latency_ratio_max: Annotated[
        float, typer.Option(min=0, help="For the 95th percentile of a job's time.")
    ] = DEFAULTS.latency_ratio_max,
    size_ratio_max: Annotated[
        float, typer.Option(min=1, help="For a job's bytes and its files, either way.")
    ] = DEFAULTS.size_ratio_max,
    as_json: Json = False,
) -> None:
    """Compare a route's canary targets and shadows with its busiest target. Exits with 1 past a threshold.

    A shadow is compared with its original, and agrees if its end, and its files' number and types, are the same. A
    canary also fails if it makes other types of file. Either fails if its share of hung jobs is past the failure gap.

    Canceled and erased jobs are not counted, and a job that fell back counts for the target that ran it.
    """
    from msgspec.structs import asdict

    from jobrelay.cli.output import plain, print_json, tell
    from jobrelay.cli.remote import connect
    from jobrelay.client import calls
    from jobrelay.schemas.comparisons import breaches
    from jobrelay.schemas.errors import JobrelayError

    limits = Thresholds(
        jobs_min=jobs_min,
        agreement_min=agreement_min,
        failure_gap_max=failure_gap_max,
        latency_ratio_max=latency_ratio_max,
        size_ratio_max=size_ratio_max,
    )
    start = parse_time("--since", since)
    found = connect().send(calls.comparisons(route=route, since=start and start.isoformat(), tenant=tenant)).items
    if not found:
        raise JobrelayError("No route is set up.")
    comparable = [it for it in found if it.has_rivals]
    judged = [(it, list(breaches(it, limits))) for it in comparable or found]
    for comparison, problems in judged:
        if as_json:
            print_json([asdict(comparison) | {"breaches": problems}])
        else:
            _print(comparison)
            print("".join(f"  {plain(problem)}\n" for problem in problems))
    passed = not any(problems for _, problems in judged)
    tell("Every figure is within its threshold." if passed else "The comparison has not passed.")
    raise typer.Exit(0 if passed else 1)


def _print(comparison: "Comparison") -> None:
    from jobrelay.cli.output import plain, print_table

    print(f"{plain(comparison.route)}, since {plain(comparison.since)}")
    rows = [_row("other" if place else "busiest", arm) for place, arm in enumerate(comparison.arms)]
    for pairs in comparison.shadows:
        shares = (pairs.states_agree, pairs.file_counts_agree, pairs.file_types_agree)
        agreement = "ends {}, counts {}, types {}".format(*(_shown(share, ".0%") for share in shares))
        rows += [_row("shadowed", pairs.original), _row("shadow", pairs.shadow, agreement)]
    columns = ("", "provider", "model", "jobs", "failed", "hung", "p50 s", "p95 s", "p99 s", "files", "bytes", "types")
    print_table((*columns, "agree"), rows, indent="  ")


def _row(role: str, arm: "Arm", agreement: str = "") -> tuple[object, ...]:
    seconds = (_shown(it, ".2f") for it in (arm.seconds_p50, arm.seconds_p95, arm.seconds_p99))
    files = (_shown(arm.files_per_job, ".2f"), _shown(arm.bytes_per_job, ".0f"), ", ".join(arm.file_types))
    jobs = (arm.jobs, _shown(arm.failure_rate, ".1%"), arm.hung_jobs)
    return role, arm.provider, arm.model, *jobs, *seconds, *files, agreement


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
