"""Standard jobs a second at full load."""

from bench.rig import Rig
from bench.standard_job import compare_throughput
from bench.stores import directory
from bench.systems.dbos import DBOS
from bench.systems.relay import JOBRELAY
from bench.systems.restate import RESTATE
from bench.tables import print_costs, print_rates, print_ratios


def run(rig: Rig) -> None:
    results = compare_throughput(rig, "jobs", (JOBRELAY, RESTATE, DBOS), directory)
    print_rates("Jobs a second", results)
    print_costs("CPU ms a job", results)
    print_ratios(results, {("jobrelay", "Restate"): 3, ("jobrelay", "DBOS"): 8})
