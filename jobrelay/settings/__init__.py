"""All settings, with one module for each subject."""

from jobrelay.settings.behaviour import CallbackSettings, FileSettings, LimitSettings, TenantSettings, TimingSettings
from jobrelay.settings.fields import MIB, is_loopback
from jobrelay.settings.providers import ProviderSettings
from jobrelay.settings.root import Settings
from jobrelay.settings.servers import KafkaSettings, StorageSettings

__all__ = [
    "MIB",
    "CallbackSettings",
    "FileSettings",
    "KafkaSettings",
    "LimitSettings",
    "ProviderSettings",
    "Settings",
    "StorageSettings",
    "TenantSettings",
    "TimingSettings",
    "is_loopback",
]
