"""The adapter of a described provider, with a scripted server behind it."""

from contextlib import asynccontextmanager

from jobrelay.adapters.registry import open_adapters
from jobrelay.settings.loading import load_settings
from tests.support.endpoint import Endpoint

SERVERS = {
    "JOBRELAY_SECRET_KEY": "a key for tests, and for nothing else",
    "JOBRELAY_DATABASE__URL": "postgresql://nowhere",
    "JOBRELAY_KAFKA__BOOTSTRAP_SERVERS": "127.0.0.1:1",
    "JOBRELAY_STORAGE__URL": "file:///nowhere",
}


def adapter_of(folder, text):
    """The account `acme` of these settings."""
    (folder / "settings.toml").write_text(text)
    return open_adapters(load_settings(folder / "settings.toml", SERVERS))["acme"]


@asynccontextmanager
async def described(folder, text, answer):
    """ORIGIN in the settings stands for the server's address."""
    async with Endpoint(answer) as server:
        adapter = adapter_of(folder, f'[providers.acme]\nbase_url = "ORIGIN"\n{text}'.replace("ORIGIN", server.url))
        try:
            yield adapter, server
        finally:
            await adapter.close()
