"""What a simulator does wrong, and how often. Every field may be changed while it runs."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from jobrelay.schemas.errors import JobrelayError

Chance = Annotated[float, msgspec.Meta(ge=0, le=1)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
CallKind = Literal["create", "read", "list", "cancel", "download", "stream", "result", "keys", "upload"]

# In `fail_next`, this acts on the call and then closes the connection.
HANG_UP = 0


class Faults(msgspec.Struct, kw_only=True):
    slow_create: Chance = 0
    slow_seconds: Seconds = 2
    lost_create_reply: Chance = 0
    create_5xx: Chance = 0
    create_5xx_after: Chance = 0
    create_429: Chance = 0
    read_429: Chance = 0
    read_5xx: Chance = 0
    read_404: Chance = 0
    missing_seconds: Seconds = 2
    retry_after_seconds: Seconds = 1
    retry_after_header: bool = False
    hanging_cancel: Chance = 0
    slow_cancel: bool = False
    finish_before_cancel: bool = False

    duplicate_webhook: Chance = 0
    missing_webhook: Chance = 0
    late_webhook: Chance = 0
    late_seconds: Seconds = 2
    reordered_webhook: Chance = 0
    invalid_webhook: Chance = 0
    repeat_terminal_webhook: bool = False
    progress_webhook_seconds: Seconds = 0.5

    truncated_file: Chance = 0
    file_5xx: Chance = 0
    stalled_file: Chance = 0
    trickling_file: Chance = 0
    file_404: Chance = 0
    file_lifetime_seconds: Seconds | None = None
    range_requests: bool = True

    account_status: Literal[401, 402, 403] | None = None
    outage: Annotated[int, msgspec.Meta(ge=500, le=599)] | None = None
    gateway_403: Literal["html", "text"] | None = None
    throttled_models: tuple[str, ...] = ()
    clock_offset_seconds: Annotated[float, msgspec.Meta(ge=-86_400, le=86_400)] = 0
    missing_models: tuple[str, ...] = ()
    creates_per_second: Annotated[float, msgspec.Meta(gt=0)] | None = None
    create_burst: Annotated[int, msgspec.Meta(ge=1)] = 1
    fail_next: dict[CallKind, list[Annotated[int, msgspec.Meta(ge=0, le=599)]]] = msgspec.field(default_factory=dict)

    # The provider's documents leave these open, so a client has to work either way.
    echo_webhook: bool = True
    altered_input: bool = False
    list_has_webhook: bool = False
    list_has_input: bool = True
    list_delay_seconds: Seconds = 0
    cancel_finished_status: Annotated[int, msgspec.Meta(ge=200, le=499)] = 200
    silent_ends: tuple[str, ...] = ()
    retry_keeps_timestamp: bool = False
    other_error_bodies: bool = False

    # Replicate
    iterator_versions: bool = False
    # fal
    keys_down: bool = False
    private_files: Literal["forbid", "hide"] | None = None
    padded_keys: bool = False
    null_payload: bool = False
    null_urls: bool = False
    status_has_error: bool = True
    queued_cancel_is_requested: bool = False
    list_has_unfinished: bool = True
    # Runpod
    empty_webhook: bool = False
    cancel_always_says_canceled: bool = False
    # OpenAI
    list_oldest_first: bool = False
    # Black Forest Labs
    error_as_503: bool = True
    read_delay_seconds: Seconds = 0
    expired_is_gone: bool = False
    # Runway
    canceled_is_gone: bool = False
    canceled_with_one_l: bool = False
    # Cog
    slots: Annotated[int, msgspec.Meta(ge=0)] = 1
    cog_0_16: bool = False
    # The file cloud
    broken_replies: bool = False

    def update(self, changes: Mapping[str, object]) -> None:
        """Check values that come from outside, then apply all of them or none."""
        for name in changes:
            if name not in self.__struct_fields__:
                [nearest] = difflib.get_close_matches(name, self.__struct_fields__, n=1, cutoff=0)
                raise JobrelayError(f"There is no fault named {name!r}. The nearest is {nearest!r}.")
        try:
            checked = msgspec.convert(changes, Faults)
        except msgspec.ValidationError as error:
            raise JobrelayError(f"Bad value for a fault: {error}") from None
        for name in changes:
            setattr(self, name, getattr(checked, name))
