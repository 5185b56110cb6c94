"""Writes a download to a temporary file, and gives it its name only if its SHA-256 is right."""

import hashlib
import os
from pathlib import Path
from typing import Self

import httpx

from jobrelay.client.calls import segment
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.views import Asset


class PartialFile:
    def __init__(self, asset: Asset, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        # The URL is built from the id and not taken from the event, so the API key goes only to the client's own
        # server.
        self._url = f"/v1/assets/{segment(asset.asset_id)}"
        self._asset = asset
        self._draft = self.path.with_name(f".{self.path.name}.{os.urandom(4).hex()}.part")
        self._digest = hashlib.sha256()

    def __enter__(self) -> Self:
        self._file = self._draft.open("wb")
        return self

    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        """Ask for only the missing bytes, if an earlier try broke off."""
        headers = {"Range": f"bytes={self._file.tell()}-"} if self._file.tell() else {}
        return http.build_request("GET", self._url, headers=headers)

    def write(self, chunk: bytes) -> None:
        self._digest.update(chunk)
        self._file.write(chunk)

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            self._file.close()
            if failure is None:
                if self._digest.hexdigest() != self._asset.sha256:
                    raise JobrelayError(f"The bytes of {self._asset.asset_id} do not match its SHA-256.")
                self._draft.replace(self.path)
        finally:
            self._draft.unlink(missing_ok=True)
