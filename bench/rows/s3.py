"""Standard jobs a second, with their files stored in MinIO."""

from bench.rig import Rig
from bench.standard_job import compare_throughput
from bench.stores import bucket
from bench.systems.relay import JOBRELAY
from bench.systems.restate import RESTATE
from bench.tables import print_costs, print_rates, print_ratios


def run(rig: Rig) -> None:
    results = compare_throughput(rig, "s3", (JOBRELAY, RESTATE), bucket)
    print_rates("Jobs a second", results)
    print_costs("CPU ms a job", results)
    print_ratios(results, {("jobrelay", "Restate"): 2})
