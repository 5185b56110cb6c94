"""The records of the `revocations` topic."""

from datetime import datetime

from msgspec import Struct


class Revocation(Struct, frozen=True, omit_defaults=True):
    """A change that no restore may undo: something was revoked, rotated or erased, or a budget or a pause was set."""

    # `key`, `links`, `callback_secret`, `upload`, `budget` or `pause`. A kind from a newer release is kept and ignored.
    kind: str
    subject: str  # The key's id, the asset's id, the tenant, `tenant/user` or the account.
    number: int  # The link epoch or the secret's generation that begins here, or 0.
    at: datetime
    value: str | None = None  # A budget's amount and period, or who paused. It is empty once either is lifted.

    @property
    def key(self) -> str:
        """It includes the number, so that compaction cannot keep a late, older record in place of a newer one."""
        return f"{self.kind} {self.subject} {self.number}"
