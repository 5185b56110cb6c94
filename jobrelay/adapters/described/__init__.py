"""`kind = "http"`: an adapter that its settings describe."""

from jobrelay.adapters.described.adapter import DescribedAdapter

__all__ = ["DescribedAdapter"]
