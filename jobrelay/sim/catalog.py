"""Every simulator, by the name that `jobrelay sim` takes."""

from typing import Any

from jobrelay.sim.bfl import BflSim
from jobrelay.sim.cog import CogSim
from jobrelay.sim.exchanges.simulator import simulator_of
from jobrelay.sim.fal import FalSim
from jobrelay.sim.file_cloud import FileCloudSim
from jobrelay.sim.openai import OpenAISim
from jobrelay.sim.replicate import ReplicateSim
from jobrelay.sim.runpod import RunpodSim
from jobrelay.sim.runway import RunwaySim
from jobrelay.sim.simulator import Simulator

FROM_EXCHANGES = {
    name: simulator_of(name) for name in ("gemini", "vertex", "anthropic", "luma", "kling", "elevenlabs", "assemblyai")
}
SIMULATORS: dict[str, type[Simulator[Any]]] = {
    "replicate": ReplicateSim,
    "fal": FalSim,
    "runpod": RunpodSim,
    "openai": OpenAISim,
    "bfl": BflSim,
    "runway": RunwaySim,
    "cog": CogSim,
    "file-cloud": FileCloudSim,
    **FROM_EXCHANGES,
}
