"""What the rows know of a running system."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import orjson

from bench.load import Driver, Target
from bench.rig import Rig, Space
from bench.stores import Store


@dataclass(frozen=True)
class Setting:
    """Everything that a system is given. It is made the same way for each."""

    rig: Rig
    space: Space
    driver: Driver
    store: Store

    @property
    def completions_topic(self) -> str:
        return f"{self.space.name}.completions"

    def peer_variables(self, topic: str, webhook_url: str = "") -> dict[str, str]:
        """For `bench.peers.settings`."""
        settings = {
            "kafka": self.rig.topics.bootstrap_servers,
            "topic": topic,
            "database_url": self.space.database_url,
            "storage": self.store.settings,
            "provider_url": self.driver.base_url,
            "provider_key": self.driver.api_key,
            "webhook_secret": self.driver.webhook_secret,
            "webhook_url": webhook_url,
        }
        return {"PEER_SETTINGS": orjson.dumps(settings).decode()}


@dataclass(frozen=True)
class Serving:
    target: Target
    pids: dict[str, int]


@dataclass(frozen=True)
class System:
    name: str
    in_flight: int  # At full load: enough to keep it busy, and not so many that they slow it down.
    serve: Callable[[Setting], AbstractContextManager[Serving]]
