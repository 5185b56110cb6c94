"""The simulator's record of one prediction or training."""

import base64
import os
from dataclasses import dataclass, field

from jobrelay.sim.job import OUTCOMES, Job

TERMINAL = (*OUTCOMES, "aborted")
DEFAULT_EVENTS = ("output", "completed")


@dataclass(slots=True, kw_only=True, eq=False)
class Prediction(Job):
    id: str = field(default_factory=lambda: base64.b32encode(os.urandom(16))[:26].decode().lower())
    version: str
    deployment: str | None = None
    # Only a training has a destination.
    destination: str | None = None
    webhook_events_filter: tuple[str, ...] | None = None
    streams: bool = False

    @property
    def collection(self) -> str:
        return "trainings" if self.destination else "predictions"
