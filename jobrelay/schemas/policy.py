"""The timings that `decide` follows for one provider account."""

from msgspec import Struct

from jobrelay.schemas.settings import TimingSettings


class Policy(Struct, frozen=True):
    timing: TimingSettings
    deadline_seconds: float
    has_webhooks: bool
