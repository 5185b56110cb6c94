"""What applications import. It loads no server module."""

from jobrelay.client.asynchronous import AsyncClient
from jobrelay.client.blocking import Client
from jobrelay.client.protocol import ApiError, Unreachable, WaitTimeout
from jobrelay.client.subscriber import Subscriber
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.events import Completion
from jobrelay.schemas.views import Asset, Job

__all__ = [
    "ApiError",
    "Asset",
    "AsyncClient",
    "Client",
    "Completion",
    "Job",
    "JobrelayError",
    "Subscriber",
    "Unreachable",
    "WaitTimeout",
]
