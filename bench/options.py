"""The benchmark's command line."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jobrelay.server.roles import ROLES

ROWS = (
    "jobs",
    "latency",
    "webhooks",
    "replay",
    "live",
    "publisher",
    "s3",
    "large-file",
    "takeover",
    "lag",
    "open-jobs",
    "features",
    "calls",
    "usage",
    "big-ledger",
    "upgrade",
    "year",
)
SYSTEMS = ("jobrelay", "restate", "dbos", "fastapi", "faust", "quix", "curl")
WORKERS = 2  # As in the deployment guide.

Layout = list[list[str]]


@dataclass(frozen=True)
class Options:
    rows: Sequence[str]
    only: Sequence[str]
    scale: float
    repeats: int
    layout: Layout
    workers: int
    in_flight: int | None
    profile: Path | None

    def wants(self, system: str) -> bool:
        return system.split()[0].lower() in self.only

    def count(self, full: int, least: int = 1) -> int:
        return max(least, round(full * self.scale))

    def seconds(self, full: float) -> float:
        return max(0.5, full * self.scale)


def parse_options() -> Options:
    parser = argparse.ArgumentParser("python -m bench", description="Measure jobrelay beside its alternatives.")
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default all")
    add("--only", default=",".join(SYSTEMS), metavar="A,B", help=f"run only these of {', '.join(SYSTEMS)}")
    add("--scale", type=float, default=1, help="multiplies sizes and durations (default 1)")
    add("--repeats", type=int, default=3, help="timed runs behind each median (default 3)")
    add("--workers", type=int, metavar="N", help=f"of each `jobrelay serve` (default {WORKERS}, or 1 with --layout)")
    add("--layout", help="the roles of several `jobrelay serve`, such as api,receiver,submitter/rest (default: all)")
    add("--in-flight", type=int, metavar="N", help="jobs in flight at full load, in place of each system's own number")
    add("--profile", type=Path, metavar="DIR", help="write py-spy's collapsed stacks of jobrelay's timed runs here")
    given = parser.parse_args()
    only, layout = given.only.lower().split(","), parse_layout(given.layout or "all")
    workers = given.workers if given.workers is not None else 1 if given.layout else WORKERS
    roles = [role for process in layout for role in process]
    for kind, names, known in (("row", given.rows, ROWS), ("system", only, SYSTEMS), ("role", roles, ROLES)):
        if unknown := [name for name in names if name not in known]:
            parser.error(f"there is no {kind} {unknown[0]!r}; choose from {', '.join(known)}")
    if set(roles) != set(ROLES) or not all(layout):
        parser.error("--layout must give every role a process, and every process a role")
    if given.scale <= 0 or min(given.repeats, workers) < 1 or (given.in_flight is not None and given.in_flight < 1):
        parser.error("--scale, --repeats, --workers and --in-flight must be above zero")
    return Options(
        given.rows or ROWS, only, given.scale, given.repeats, layout, workers, given.in_flight, given.profile
    )


def parse_layout(text: str) -> Layout:
    """`rest` stands for the roles that no process names."""
    processes = [process.split(",") for process in text.split("/")]
    rest = [role for role in ROLES if not any(role in process for process in processes)]
    short = {"all": ROLES, "rest": rest}
    return [[role for word in process for role in short.get(word, [word])] for process in processes]
