"""A recording, as its file holds it."""

from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct, field

from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.records import JobRow

StepKind = Literal["upload", "create", "read", "webhook", "list", "cancel", "file", "late_cancel", "unknown_job"]


class Message(Struct, omit_defaults=True):
    """A request or a reply. `body` is empty for an upload, and only the start of a downloaded file."""

    headers: dict[str, str]
    body: str = ""
    encoding: Literal["utf-8", "latin-1"] = "utf-8"  # In Latin-1, any bytes are text.
    size: int = 0

    def keep(self, content: bytes) -> Self:
        try:
            self.body = content.decode()
        except UnicodeDecodeError:
            self.body, self.encoding = content.decode("latin-1"), "latin-1"
        return self

    @property
    def content(self) -> bytes:
        return self.body.encode(self.encoding)


class Exchange(Struct, omit_defaults=True):
    method: str
    url: str
    request: Message
    status: int | None = None
    reply: Message | None = None
    failure: str | None = None  # Why the reply did not come, or broke off.
    was_sent: bool = True


class Step(Struct, omit_defaults=True):
    """One thing that the adapter was asked to do."""

    kind: StepKind
    given: dict[str, Any] = field(default_factory=dict)
    exchanges: list[Exchange] = field(default_factory=list)
    reading: dict[str, Any] = field(default_factory=dict)  # What the adapter made of them. A replay must agree.
    measured: dict[str, Any] = field(default_factory=dict)  # What only the real run could show.
    seconds: float = 0  # When it began, counted from the recording's start.


class Recording(Struct, kw_only=True):
    version: Literal[1] = 1
    started_at: datetime
    provider: str
    account: dict[str, Any]  # Its table in the settings, without secrets.
    model: str
    reference: str
    webhook_url: str | None = None
    took_webhooks: bool = False
    steps: list[Step] = field(default_factory=list)

    def steps_of(self, *kinds: StepKind) -> list[Step]:
        return [step for step in self.steps if step.kind in kinds and step.reading]

    def as_row(self) -> JobRow:
        """The job as a ledger would hold it, for the code that prices it and copies its files."""
        return JobRow(
            job_id="job",
            tenant="try",
            key_kind="caller",
            request_key="",
            request_hash="",
            provider=self.provider,
            model=self.model,
            created_at=self.started_at,
        )

    def encoded(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def load_recording(path: Path) -> Recording:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Recording)
    except OSError as error:
        raise JobrelayError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise JobrelayError(f"{path} is not a recording of `jobrelay providers try`: {error}.") from None
