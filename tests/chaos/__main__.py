"""The command behind `make chaos`."""

import argparse
import gc
import math
import shutil
import sys
import tempfile
from pathlib import Path

import uvloop

from jobrelay.cli.output import print_table, tell
from tests.chaos.run import Run

parser = argparse.ArgumentParser(prog="python -m tests.chaos")
parser.add_argument("--jobs", type=int, default=50_000)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--brokers", type=int, default=1, choices=(1, 3))
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--at-once", type=int, default=2, help="how many faults may overlap")
parser.add_argument("--minutes", type=float, default=math.inf, help="stop the load after this long, and check what ran")
parser.add_argument("--only", help="deal only the faults whose names match this regular expression")
options = parser.parse_args()

# This process is also the provider and every proxy. A full collection of a large run's records would stop them all.
gc.set_threshold(100_000, 10, 2**30)

folder = Path(tempfile.mkdtemp(prefix="jobrelay-chaos-"))
tell(f"Logs and data are in {folder}. They stay if the run fails.")
outcome = uvloop.run(Run(folder, say=tell, **vars(options)).outcome())

for title, counts in (
    ("Faults", outcome.faults),
    ("Faults of the provider's calls, webhooks and files", outcome.provider_faults),
    ("Ends", outcome.ends),
):
    print(f"\n{title}: {counts.total()}")
    print_table((), sorted(counts.items()), indent="  ")
print(f"\nJobs added at the end, since only a later job can prove a create absent: {outcome.later_jobs}")
print(f"Seconds under load: {outcome.seconds:.0f}\n")
print_table((), [("BROKEN" if it.breaches else "ok", it.promise, it.summary) for it in outcome.findings])
if outcome.breaches:
    sys.exit("\n".join(breach for finding in outcome.findings for breach in finding.breaches[:10]))
shutil.rmtree(folder)
