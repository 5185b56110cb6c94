"""Runs one job at a real provider with no servers, records every exchange, and replays the recording as a test."""

from jobrelay.recording.replaying import Difference, replay

__all__ = ["Difference", "replay"]
