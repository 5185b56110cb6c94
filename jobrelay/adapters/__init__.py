"""One module per provider. A third party's adapter imports what it needs from here."""

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.outputs import OutputFile
from jobrelay.adapters.types import (
    InputFile,
    Listing,
    Live,
    NoSuchJob,
    NotNow,
    Order,
    ProviderJob,
    Record,
    Rejected,
    Traits,
    Unreadable,
)
from jobrelay.net.http import CallFailed, NotSent
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.observation import Observation

__all__ = [
    "Adapter",
    "CallFailed",
    "InputFile",
    "Listing",
    "Live",
    "NoSuchJob",
    "NotNow",
    "NotSent",
    "Observation",
    "Order",
    "OutputFile",
    "ProviderJob",
    "Record",
    "Refusal",
    "Rejected",
    "Traits",
    "Unreadable",
]
