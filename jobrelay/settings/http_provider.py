"""The settings of `kind = "http"`, which define a provider's API without any code."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from jobrelay.schemas.paths import checked_path
from jobrelay.schemas.states import State
from jobrelay.settings.fields import HostPattern, HttpUrl, Name, Positive, Section, Several, shaped
from jobrelay.settings.providers import ProviderSettings


def _as_list(value: object) -> object:
    """Wrap a single value in a list. It is not split, because a status or a path may hold spaces and commas."""
    return [value] if isinstance(value, str | int) else value


JsonPath = Annotated[str, AfterValidator(checked_path)]
JsonPaths = Annotated[tuple[JsonPath, ...], BeforeValidator(_as_list)]
Statuses = Annotated[tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...], BeforeValidator(_as_list)]
HeaderName = Annotated[str, shaped(r"[A-Za-z0-9_-]+", "a header's name")]
HeaderValue = Annotated[str, shaped(r"[ -~]+", "printable ASCII")]


class Call(Section):
    call: Annotated[str, shaped(r"(GET|POST|PUT|PATCH|DELETE) /\S*", 'a method and a path, as in "POST /jobs"')]
    body: JsonValue = None

    @model_validator(mode="before")
    @classmethod
    def _from_one_line(cls, given: Any) -> Any:
        return {"call": given} if isinstance(given, str) else given


class CreateCall(Call):
    extra: dict[str, JsonValue] = Field(default_factory=dict)
    format: Literal["json", "multipart", "file"] = "json"
    idempotency_header: HeaderName | None = None


class StatusCall(Call):
    url: JsonPath | None = None


class CancelCall(Call):
    only_while: Several[Literal["queued", "running"]] | None = None


class ConfirmCall(Call):
    items: JsonPath = "$"
    match: dict[JsonPath, JsonValue] = Field(default_factory=dict)


class FindCall(ConfirmCall):
    id: JsonPath | None = None
    reference: JsonPath | None = None
    created_at: JsonPath | None = None
    next: JsonPath | None = None
    is_complete: bool = False


class ReplyPaths(Section):
    id: JsonPath = "$.id"
    status: JsonPath = "$.status"
    output: JsonPath = "$"
    files: JsonPaths | None = None
    error: JsonPaths = ("$.error",)
    progress: JsonPath | None = None
    input: JsonPath | None = None


class Action(Section):
    """One thing that a provider can do: a job if it has `status`, or an immediate write if it has `confirm`."""

    create: CreateCall | None = None
    status: StatusCall | None = None
    confirm: ConfirmCall | None = None
    cancel: CancelCall | None = None
    find: FindCall | None = None
    reply: ReplyPaths = ReplyPaths()
    states: dict[Literal["queued", "running", "completed", "failed", "canceled"], Statuses] = Field(
        default_factory=dict
    )

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.create is None:
            if self.model_fields_set & set(Action.model_fields):
                raise ValueError('needs create, as in create = "POST /jobs"')
        elif (self.status is None) == (self.confirm is None):
            raise ValueError("needs either status, for a job, or confirm, for a write that answers at once")
        elif self.status and not self.states.get("completed"):
            raise ValueError("needs states.completed: the statuses that mean success")
        elif self.confirm and not self.confirm.match:
            raise ValueError("needs confirm.match: what must be read back for the write to count")
        statuses = [status for listed in self.states.values() for status in listed]
        if repeated := [status for status in statuses if statuses.count(status) > 1]:
            raise ValueError(f"lists the status {repeated[0]!r} twice in states")
        return self

    def state_of(self, status: str) -> State | None:
        return next((state for state, listed in self.states.items() if status in listed), None)


class WebhookSettings(Section):
    scheme: Literal["standard", "hmac", "ed25519", "token"]
    id: JsonPath = "$.id"
    header: HeaderName | None = None
    prefix: str = ""
    encoding: Literal["hex", "base64"] = "hex"
    message: str = "{body}"
    timestamp_header: HeaderName | None = None
    id_header: HeaderName | None = None
    keys_url: HttpUrl | None = None

    @model_validator(mode="after")
    def _can_be_checked(self) -> Self:
        parts = set(re.findall(r"\{(.*?)\}", self.message))
        if "body" not in parts or parts - {"body", "timestamp", "id"}:
            raise ValueError("message must hold {body}, and may hold {timestamp} and {id}")
        needed = {
            "header": self.scheme in ("hmac", "ed25519"),
            "keys_url": self.scheme == "ed25519",
            "timestamp_header": "timestamp" in parts,
            "id_header": "id" in parts,
        }
        if missing := [name for name, is_needed in needed.items() if is_needed and getattr(self, name) is None]:
            raise ValueError(f"needs {missing[0]}")
        return self


class HttpProviderSettings(ProviderSettings, Action):
    """The account's own calls serve every model that is not the name of one of its `actions`."""

    base_url: HttpUrl
    preset: str | None = None
    auth: Annotated[str, shaped(r"[\w-]+: [ -~]*\{api_key\}[ -~]*", 'a header, as in "X-Key: {api_key}"')] = (
        "Authorization: Bearer {api_key}"
    )
    headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict)
    api_hosts: Several[HostPattern] = ()
    file_hosts: Several[HostPattern] = ()
    limits_per: Literal["account", "model"] | JsonPath = "account"
    account_refusals: Statuses = ()
    keeps_seconds: Positive | None = None
    openapi: Path | None = None
    webhook: WebhookSettings | None = None
    actions: dict[Name, Action] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _can_do_something(self) -> Self:
        if self.create is None and not self.actions:
            raise ValueError("needs a preset, create or actions")
        if empty := [name for name, action in self.actions.items() if action.create is None]:
            raise ValueError(f"needs actions.{empty[0]}.create")
        if self.webhook and self.webhook.scheme in ("standard", "hmac") and not self.webhook_secret:
            raise ValueError(f"needs webhook_secret for the scheme {self.webhook.scheme}")
        return self
