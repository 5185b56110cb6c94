"""The input files that this process has handed to one provider lately.

Jobs that share a file then share its upload. It also lets a slow upload through: a create must leave soon after its
claim, so the job is claimed again, and this time its file is already there.
"""

import asyncio
import time
from weakref import WeakValueDictionary

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.input_files import hand_over
from jobrelay.adapters.types import InputFile

REUSE_SECONDS = 3600


class HandedFiles:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._uploads: dict[str, tuple[float, str]] = {}  # By asset, oldest first: the time, and the provider's URL.
        self._uploading = WeakValueDictionary[str, asyncio.Lock]()

    async def url_of(self, asset_id: str, file: InputFile) -> str:
        if not self._adapter.traits.upload_bytes_max:
            return await hand_over(self._adapter, file)
        async with self._uploading.setdefault(asset_id, asyncio.Lock()):
            self._forget_old()
            if asset_id not in self._uploads:
                url = await hand_over(self._adapter, file)
                self._uploads[asset_id] = time.monotonic(), url
            return self._uploads[asset_id][1]

    def _forget_old(self) -> None:
        too_old = time.monotonic() - REUSE_SECONDS
        while (oldest := next(iter(self._uploads), None)) and self._uploads[oldest][0] < too_old:
            del self._uploads[oldest]
