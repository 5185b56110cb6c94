"""The settings of `kind = "http"`, which define a provider's API without any code."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from jobrelay.schemas.paths import checked_path
from jobrelay.settings.fields import HeaderName, HostPattern, HttpUrl, Name, Positive, Section, Several, shaped
from jobrelay.settings.providers import ProviderSettings
from jobrelay.settings.rules import JobVerdict, Rule, Texts, as_list
from jobrelay.settings.tokens import JwtSettings, OAuthSettings

JsonPath = Annotated[str, AfterValidator(checked_path)]
JsonPaths = Annotated[tuple[JsonPath, ...], BeforeValidator(as_list)]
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


class DownloadCall(Call):
    call: Annotated[str, shaped(r"GET /\S*", 'GET and a path, as in "GET /jobs/{id}/content"')]
    body: None = None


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
    usage: JsonPaths = ()
    cost: JsonPath | None = None
    logs: JsonPaths = ()
    progress: JsonPath | None = None
    progress_max: Positive = 1
    input: JsonPath | None = None
    embedded_json: JsonPaths = ()


class Action(Section):
    """One thing that a provider can do: an immediate write if it has `confirm`, and otherwise a job."""

    create: CreateCall | None = None
    status: StatusCall | None = None
    result: StatusCall | None = None
    download: DownloadCall | None = None
    confirm: ConfirmCall | None = None
    cancel: CancelCall | None = None
    find: FindCall | None = None
    reply: ReplyPaths = ReplyPaths()
    rules: tuple[Rule, ...] = ()
    states: dict[JobVerdict, Texts] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        verdicts = {rule.then for rule in self.rules} | {state for state, listed in self.states.items() if listed}
        if self.create is None:
            if self.model_fields_set & (set(Action.model_fields) - {"rules"}) or verdicts & set(get_args(JobVerdict)):
                raise ValueError('needs create, as in create = "POST /jobs"')
        elif self.status and self.confirm:
            raise ValueError("needs either status, for a job, or confirm, for a write that answers at once, not both")
        elif not self.status and (self.result or self.download or (self.cancel and self.cancel.only_while)):
            raise ValueError("needs status, since result, download and cancel.only_while each follow a status read")
        elif not self.confirm and "completed" not in verdicts:
            raise ValueError(
                'needs states.completed, the statuses that mean success, or a rule with then = "completed"'
            )
        elif self.confirm and not self.confirm.match:
            raise ValueError("needs confirm.match: what must be read back for the write to count")
        statuses = [status for listed in self.states.values() for status in listed]
        if repeated := [status for status in statuses if statuses.count(status) > 1]:
            raise ValueError(f"lists the status {repeated[0]!r} twice in states")
        return self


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
    jwt: JwtSettings | None = None
    oauth: OAuthSettings | None = None
    google_key_file: Path | None = None  # Loading turns it into `jwt` and `oauth`.
    headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict)
    api_hosts: Several[HostPattern] = ()
    file_hosts: Several[HostPattern] = ()
    limits_per: Literal["account", "model"] | JsonPath = "account"
    account_refusals: Texts = ()
    keeps_seconds: Positive | None = None
    openapi: Path | None = None
    webhook: WebhookSettings | None = None
    actions: dict[Name, Action] = Field(default_factory=dict)

    @property
    def is_webhook_only(self) -> bool:
        return bool(self.create and not (self.status or self.confirm))

    @model_validator(mode="after")
    def _can_do_something(self) -> Self:
        if self.create is None and not self.actions:
            raise ValueError("needs a preset, create or actions")
        if empty := [name for name, action in self.actions.items() if action.create is None]:
            raise ValueError(f"needs actions.{empty[0]}.create")
        if any(not (it.status or it.confirm) for it in self.actions.values()) or (
            self.is_webhook_only and (self.actions or not self.webhook)
        ):
            raise ValueError(
                "needs either status, for a job, or confirm, for a write that answers at once, beside each create. "
                "Only an account with a webhook and no actions can do without"
            )
        if self.oauth and not (self.jwt or self.oauth.client_id):
            raise ValueError("needs google_key_file, jwt or oauth.client_id, to ask for a token with")
        if self.webhook and self.webhook.scheme in ("standard", "hmac") and not self.webhook_secret:
            raise ValueError(f"needs webhook_secret for the scheme {self.webhook.scheme}")
        return self
