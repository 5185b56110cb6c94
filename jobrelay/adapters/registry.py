"""Which adapter serves which `kind`."""

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.replicate.adapter import ReplicateAdapter
from jobrelay.schemas.settings import Settings

KINDS: dict[str, type[Adapter]] = {"replicate": ReplicateAdapter}


def open_adapters(settings: Settings) -> dict[str, Adapter]:
    return {name: KINDS[account.kind](name, settings) for name, account in settings.providers.items()}
