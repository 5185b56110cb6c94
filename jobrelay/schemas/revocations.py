"""The records of the `revocations` topic."""

from datetime import datetime

from msgspec import Struct


class Revocation(Struct, frozen=True):
    """An API key or a file's links were revoked, a callback secret was rotated, or an upload was erased."""

    kind: str  # `key`, `links`, `callback_secret` or `upload`. A kind from a newer release is kept and ignored.
    subject: str  # The key's id, the asset's id or the tenant.
    number: int  # The link epoch or the secret's generation that begins here, or 0.
    at: datetime

    @property
    def key(self) -> str:
        """It includes the number, so that compaction cannot keep a late, older record in place of a newer one."""
        return f"{self.kind} {self.subject} {self.number}"
