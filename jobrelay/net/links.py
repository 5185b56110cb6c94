"""Signed links: each opens one asset until its time, or until the asset's links are revoked."""

import re
from urllib.parse import quote

from jobrelay.net.tokens import Signer, derived_keys
from jobrelay.schemas.names import ASSET_ID_PATTERN
from jobrelay.schemas.records import AssetRow
from jobrelay.schemas.render import file_name

LINKS_PATH = "/v1/links/"
FOR_GOOD = 10**12 - 1  # The latest expiry that a token can hold.

_TOKEN = re.compile(rf"({ASSET_ID_PATTERN})\.([0-9]{{1,12}})\.[0-9a-f]{{32}}")
_ECHOED_LINK = re.compile(rf'"https?:[^"\s]{{1,300}}/links\\?/({ASSET_ID_PATTERN})\.[^"]*"'.encode())


def read_token(token: str) -> tuple[str, int] | None:
    """Return the asset and the expiry that a token claims. `is_genuine` checks the claim."""
    parts = _TOKEN.fullmatch(token)
    return (parts[1], int(parts[2])) if parts else None


def steady_expiry(since: float, now: float, step_seconds: int) -> int:
    """Return a time that is one to two steps after `now`, and that changes only once a step, counted from `since`."""
    return int(since) + (max(0, int(now) - int(since)) // step_seconds + 2) * step_seconds


def without_links(echoed_input: bytes) -> bytes:
    """Turn our signed links in a provider's echo of an input back into the `$asset` marks that the caller sent."""
    return _ECHOED_LINK.sub(rb'{"$asset":"\1"}', echoed_input)


class LinkSigner:
    def __init__(self, *secret_keys: str) -> None:
        self._signer = Signer(derived_keys(secret_keys, "asset links"))

    def path(self, asset: AssetRow, expires_at: int) -> str:
        token = f"{asset.asset_id}.{expires_at}.{self._signer.sign(_claim(asset, expires_at))}"
        return f"{LINKS_PATH}{token}/{quote(file_name(asset))}"

    def is_genuine(self, token: str, asset: AssetRow, expires_at: int) -> bool:
        start, _, signature = token.rpartition(".")
        is_signed = self._signer.has_signed(_claim(asset, expires_at), signature)
        return is_signed and start == f"{asset.asset_id}.{expires_at}"


def _claim(asset: AssetRow, expires_at: int) -> str:
    return f"{asset.asset_id} {asset.link_epoch} {expires_at}"
