"""What the suite can be run on: a simulator's class, whose account names the adapter."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from jobrelay.schemas.errors import JobrelayError
from jobrelay.sim.catalog import SIMULATORS
from jobrelay.sim.openai import OpenAIBatchSim
from jobrelay.sim.replicate import ReplicateSim
from jobrelay.sim.simulator import Simulator

Subject = type[Simulator[Any]]


class ReplicateTrainingSim(ReplicateSim):
    model = f"trainings/acme/trainer:{'5c' * 32}?destination=acme/tuned"
    traits = replace(ReplicateSim.traits, one_file=True, fixed_output=True)


# The file cloud has no adapter until its actions are described.
BUILT_IN: dict[str, Subject] = {
    **{name: simulator for name, simulator in SIMULATORS.items() if name != "file-cloud"},
    "replicate-training": ReplicateTrainingSim,
    "openai-batch": OpenAIBatchSim,
}


def find_subject(name: str) -> Subject:
    if ":" not in name:
        if name not in BUILT_IN:
            raise JobrelayError(f"{name!r} is not MODULE:CLASS, nor one of: {', '.join(sorted(BUILT_IN))}.")
        return BUILT_IN[name]
    try:
        found = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise JobrelayError(f"{name} does not load: {error}. Install its package beside jobrelay.") from None
    if not (isinstance(found, type) and issubclass(found, Simulator)):
        raise JobrelayError(f"{name} is not a subclass of jobrelay.sim.simulator.Simulator.")
    return found
