"""`kind = "http"`: an adapter that its settings describe."""

from jobrelay.adapters.http_provider.adapter import HttpProviderAdapter

__all__ = ["HttpProviderAdapter"]
