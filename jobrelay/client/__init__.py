"""What applications import. It loads no server module."""

from jobrelay.client.asynchronous import AsyncClient
from jobrelay.client.blocking import Client
from jobrelay.client.callbacks import InvalidCallback, verify_callback
from jobrelay.client.inbox import Inbox
from jobrelay.client.live import LiveEvent
from jobrelay.client.protocol import ApiError, GroupTimeout, Unreachable, WaitTimeout
from jobrelay.client.subscriber import Subscriber
from jobrelay.client.verbs import BatchJob
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.events import Completion
from jobrelay.schemas.groups import Group, GroupEnd
from jobrelay.schemas.usage import Budget, Usage
from jobrelay.schemas.views import Asset, Job, Link, Receipt, Token

__all__ = [
    "ApiError",
    "Asset",
    "AsyncClient",
    "BatchJob",
    "Budget",
    "Client",
    "Completion",
    "Group",
    "GroupEnd",
    "GroupTimeout",
    "Inbox",
    "InvalidCallback",
    "Job",
    "JobrelayError",
    "Link",
    "LiveEvent",
    "Receipt",
    "Subscriber",
    "Token",
    "Unreachable",
    "Usage",
    "WaitTimeout",
    "verify_callback",
]
