"""Which adapter serves which `kind`."""

from importlib import import_module

from jobrelay.adapters.base import Adapter
from jobrelay.schemas.errors import Refusal, SettingsError
from jobrelay.settings import Settings
from jobrelay.settings.loading import plugin_kinds

# Adapters are listed by name, so that a process imports only those that it uses.
KINDS = {
    "replicate": "jobrelay.adapters.replicate:ReplicateAdapter",
    "fal": "jobrelay.adapters.fal:FalAdapter",
    "runpod": "jobrelay.adapters.runpod:RunpodAdapter",
    "openai": "jobrelay.adapters.openai:OpenAIAdapter",
    "cog": "jobrelay.adapters.cog:CogAdapter",
    "http": "jobrelay.adapters.http_provider.adapter:HttpProviderAdapter",
}


def open_adapters(settings: Settings) -> dict[str, Adapter]:
    """Does no I/O with providers. Raises `SettingsError` for an account or a route that cannot work."""
    adapters = {name: _adapter_of(name, account.kind)(name, settings) for name, account in settings.providers.items()}
    for name, adapter in adapters.items():
        try:
            if model := adapter.account.default_model:
                adapter.check_model(model)
        except Refusal as refusal:
            raise SettingsError(f"providers.{name}.adopt_model is neither a model nor a JSONPath. {refusal}") from None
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
    place = KINDS.get(kind) or plugin_kinds()[kind]
    module, _, attribute = place.partition(":")
    try:
        adapter: type[Adapter] = getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise SettingsError(f"providers.{name}.kind: its adapter, {place}, does not load: {error}") from None
    return adapter
