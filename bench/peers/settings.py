"""What the benchmark tells a peer, and the tuning that every Python peer shares with jobrelay."""

import gc
import json
import os
from typing import Any

SETTINGS: dict[str, Any] = json.loads(os.environ["PEER_SETTINGS"])


def calm_the_collector() -> None:
    gc.freeze()
    gc.set_threshold(50_000)
