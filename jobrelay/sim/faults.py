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
    slow_create: Chance = 0  # The job is created and billed, and the reply comes `slow_seconds` later.
    slow_seconds: Seconds = 2
    lost_create_reply: Chance = 0  # The job is created and billed, and then the connection closes.
    create_5xx: Chance = 0  # The create gets 503, and makes nothing.
    create_5xx_after: Chance = 0  # The job is created and billed, and then the create gets 502.
    create_429: Chance = 0  # The create gets 429, and makes nothing.
    read_429: Chance = 0
    read_5xx: Chance = 0
    read_404: Chance = 0  # A job's status reads get 404 for `missing_seconds` from the first one.
    missing_seconds: Seconds = 2
    retry_after_seconds: Seconds = 1  # An injected 429 asks for this wait, if its body has a field for it.
    retry_after_header: bool = False  # The wait is also in `Retry-After`, rounded up.
    hanging_cancel: Chance = 0  # A cancel does nothing, and gets no answer until this is set to 0.
    slow_cancel: bool = False  # A running job accepts a cancel, and runs on until its own end or `finish`.
    finish_before_cancel: bool = False  # A job reaches its scripted end just as its cancel arrives.

    duplicate_webhook: Chance = 0  # A webhook comes twice as the same message.
    missing_webhook: Chance = 0  # A webhook is dropped, with its copies and whatever a fault would send after it.
    late_webhook: Chance = 0  # A webhook comes `late_seconds` late.
    late_seconds: Seconds = 2
    reordered_webhook: Chance = 0  # One more `processing` body follows the last one, if the job sends progress.
    invalid_webhook: Chance = 0  # A signed body that is cut short, or has the wrong shape, follows the last one.
    repeat_terminal_webhook: bool = False  # The webhook of each end comes again as a new message.
    progress_webhook_seconds: Seconds = 0.5  # Webhooks for new tokens are at least this far apart, except on `step`.

    truncated_file: Chance = 0  # A download announces its full length, and closes halfway.
    file_5xx: Chance = 0
    stalled_file: Chance = 0  # A download stops halfway until this is set to 0.
    trickling_file: Chance = 0  # A download brings five bytes a second.
    file_404: Chance = 0  # A file's downloads get 404 for `missing_seconds` from the first one.
    file_lifetime_seconds: Seconds | None = None  # A job that ends from now on expires this long after its end.
    range_requests: bool = True  # Downloads obey `Range`.

    account_status: Literal[401, 402, 403] | None = None  # Every create gets this, while reads work.
    # Every call to the API gets this, with a web page.
    outage: Annotated[int, msgspec.Meta(ge=500, le=599)] | None = None
    gateway_403: Literal["html", "text"] | None = None  # Every call to the API gets a gateway's 403 in this form.
    throttled_models: tuple[str, ...] = ()  # Creates for these models or endpoints get 429.
    # The times of new jobs are this far ahead. Webhook signatures keep the true time.
    clock_offset_seconds: Annotated[float, msgspec.Meta(ge=-86_400, le=86_400)] = 0
    missing_models: tuple[str, ...] = ()  # Creates for these models, and trainings with them as `destination`, get 404.
    # Creates beyond this rate get a 429 that gives the real wait.
    creates_per_second: Annotated[float, msgspec.Meta(gt=0)] | None = None
    create_burst: Annotated[int, msgspec.Meta(ge=1)] = 1
    # These statuses are answered first. With {"read": [503, 0]}, one read gets 503 and the next no reply.
    fail_next: dict[CallKind, list[Annotated[int, msgspec.Meta(ge=0, le=599)]]] = msgspec.field(default_factory=dict)

    # The provider's documents leave these open, so a client has to work either way.
    echo_webhook: bool = True  # Replicate's predictions and webhook bodies hold `webhook`.
    altered_input: bool = False  # Replicate shows an input with a default added, data URIs cut and secrets redacted.
    list_has_webhook: bool = False  # Replicate's list items hold `webhook`.
    list_has_input: bool = True  # Replicate's and fal's list items hold the input.
    list_delay_seconds: Seconds = 0  # A new job stays out of listings for this long.
    # A cancel of an ended job gets this, at Replicate, Runpod, OpenAI and the file cloud.
    cancel_finished_status: Annotated[int, msgspec.Meta(ge=200, le=499)] = 200
    silent_ends: tuple[str, ...] = ()  # These ends, such as "canceled", send no webhook.
    retry_keeps_timestamp: bool = False  # A retried webhook is signed with its first timestamp.
    # Runpod's errors are plain text, Black Forest Labs' have other fields, and Kling's come as 200.
    other_error_bodies: bool = False

    # Replicate
    iterator_versions: bool = False  # A version's schema marks its output as an iterator.
    # fal
    keys_down: bool = False  # The server of the signing keys answers 503.
    private_files: Literal["forbid", "hide"] | None = None  # A download without a storage token gets 403 or 404.
    padded_keys: bool = False  # The signing keys have base64 padding.
    null_payload: bool = False  # A success's webhook has `payload_error` and no payload.
    null_urls: bool = False  # The three URLs in a reply are null.
    status_has_error: bool = True  # The status body has `error` after a cancel or a 422 too.
    queued_cancel_is_requested: bool = False  # Canceling a queued job gets 202, not 200.
    list_has_unfinished: bool = True  # The history lists jobs that have not ended.
    # Runpod
    empty_webhook: bool = False  # Webhooks have no body.
    cancel_always_says_canceled: bool = False  # A late cancel answers `CANCELLED`, though the job's end stands.
    # OpenAI
    list_oldest_first: bool = False  # The list of batches is reversed.
    # Black Forest Labs
    error_as_503: bool = True  # The status `Error` comes as HTTP 503.
    read_delay_seconds: Seconds = 0  # A new task reads `Task not found` for this long.
    expired_is_gone: bool = False  # Expiry removes the task as well as its file.
    # Runway
    canceled_is_gone: bool = False  # A canceled task gets 404.
    canceled_with_one_l: bool = False  # The status is spelled `CANCELED`.
    # Cog
    slots: Annotated[int, msgspec.Meta(ge=0)] = 1  # This many jobs run at once, and another gets 409.
    cog_0_16: bool = False  # The bodies and the busy answer are those of 0.16, whose files are paths on its disk.
    # The file cloud
    broken_replies: bool = False  # `created_at` is a number in each reply about one thing, which breaks the schema.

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
