"""A versioned file cloud. It is invented, and models no real service."""

from jobrelay.sim.file_cloud.simulator import OPENAPI_PATH, FileCloudSim

__all__ = ["OPENAPI_PATH", "FileCloudSim"]
