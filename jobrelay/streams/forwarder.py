"""Passes a provider's webhooks on to the handler that had them before jobrelay."""

from starlette.types import Scope

from jobrelay.adapters.base import Adapter
from jobrelay.net.hosts import HostRules
from jobrelay.net.http import CallFailed

TIMEOUT_SECONDS = 15

_OF_THIS_HOP = {
    b"host",
    b"content-length",
    b"connection",
    b"keep-alive",
    b"transfer-encoding",
    b"expect",
    b"te",
    b"upgrade",
}


class Forwarder:
    """Sends the same body, headers and query, so that the old handler's signature check still passes.

    It never retries. The receiver answers a failure with an error, and the provider then sends the webhook again.
    """

    def __init__(self, adapter: Adapter, url: str) -> None:
        self._client = adapter.client(HostRules.only_host_of(url), TIMEOUT_SECONDS)
        self._url = url

    async def forward(self, scope: Scope, body: bytes) -> str | None:
        """Returns why it failed, if it did."""
        query = scope["query_string"].decode("latin-1")
        headers = {
            name.decode(): value.decode()
            for name, value in scope["headers"]
            if name not in _OF_THIS_HOP and value.isascii()
        }
        try:
            reply = await self._client.call(
                "POST", self._url + (f"?{query}" if query else ""), headers, body, bytes_max=None
            )
        except CallFailed:
            return "it cannot be reached"  # The host is left out, because the provider shows this answer.
        return None if 200 <= reply.status < 300 else f"it answered {reply.status}"
