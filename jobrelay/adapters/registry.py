"""Which adapter serves which `kind`."""

import difflib
from importlib import import_module
from importlib.metadata import entry_points

from jobrelay.adapters.base import Adapter
from jobrelay.schemas.errors import Refusal, SettingsError
from jobrelay.schemas.settings import Settings

ENTRY_POINTS = "jobrelay.adapters"

# By name, so that a process loads only the adapters that it uses.
KINDS = {
    "replicate": "jobrelay.adapters.replicate:ReplicateAdapter",
    "fal": "jobrelay.adapters.fal:FalAdapter",
    "runpod": "jobrelay.adapters.runpod:RunpodAdapter",
    "openai": "jobrelay.adapters.openai:OpenAIAdapter",
    "cog": "jobrelay.adapters.cog:CogAdapter",
    "http": "jobrelay.adapters.described:DescribedAdapter",
}


def open_adapters(settings: Settings) -> dict[str, Adapter]:
    """Does no I/O with providers. Raises `SettingsError` for an account or a route that cannot work."""
    adapters = {name: _adapter_of(name, account.kind)(name, settings) for name, account in settings.providers.items()}
    for name, route in settings.routes.items():
        for target in route.destinations:
            if target.provider not in adapters:
                raise SettingsError(f"routes.{name} names the provider {target.provider}, which is not set up.")
            try:
                adapters[target.provider].check_model(target.model)
            except Refusal as refusal:
                raise SettingsError(f"routes.{name} names the model {target.model}. {refusal}") from None
    return adapters


def _adapter_of(name: str, kind: str) -> type[Adapter]:
    places = KINDS if kind in KINDS else {it.name: it.value for it in entry_points(group=ENTRY_POINTS)} | KINDS
    if kind not in places:
        near = difflib.get_close_matches(kind.lower(), places, n=1)
        hint = f"Did you mean {near[0]}?" if near else 'For a preset, set kind = "http" and preset = "NAME".'
        raise SettingsError(f"providers.{name}.kind must be one of: {', '.join(places)}. {hint}")
    module, _, attribute = places[kind].partition(":")
    try:
        adapter: type[Adapter] = getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise SettingsError(f"providers.{name}.kind: its adapter, {places[kind]}, does not load: {error}") from None
    return adapter
