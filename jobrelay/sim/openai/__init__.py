"""A simulator of OpenAI's Batch and background Responses APIs."""

from jobrelay.sim.openai.simulator import OpenAIBatchSim, OpenAISim

__all__ = ["OpenAIBatchSim", "OpenAISim"]
