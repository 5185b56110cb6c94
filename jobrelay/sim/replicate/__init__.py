"""A simulator of Replicate's prediction API."""

from jobrelay.sim.replicate.prediction import Prediction
from jobrelay.sim.replicate.simulator import ReplicateSim

__all__ = ["Prediction", "ReplicateSim"]
