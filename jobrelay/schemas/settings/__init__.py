"""Settings, a module to a subject."""

from jobrelay.schemas.settings.behaviour import CallbackSettings, FileSettings, LimitSettings, TimingSettings
from jobrelay.schemas.settings.fields import MIB, is_loopback
from jobrelay.schemas.settings.providers import ProviderSettings
from jobrelay.schemas.settings.root import Settings
from jobrelay.schemas.settings.servers import KafkaSettings, StorageSettings

__all__ = [
    "MIB",
    "CallbackSettings",
    "FileSettings",
    "KafkaSettings",
    "LimitSettings",
    "ProviderSettings",
    "Settings",
    "StorageSettings",
    "TimingSettings",
    "is_loopback",
]
