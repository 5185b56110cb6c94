"""The base class of adapters. An adapter translates one provider's protocol, and keeps no state about jobs."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from jobrelay.adapters.outputs import OutputFile, find_files
from jobrelay.adapters.payloads import Shape, decoded, last_logs, parse_error, without_fields
from jobrelay.adapters.types import (
    InputFile,
    Listing,
    Live,
    NoSuchJob,
    NotNow,
    Order,
    ProviderJob,
    Record,
    Rejected,
    Traits,
    Unreadable,
)
from jobrelay.adapters.verdicts import STANDARD_RULES, ReplyParts, verdict_of
from jobrelay.lifecycle.draft import Policy
from jobrelay.lifecycle.pricing import PriceList
from jobrelay.net.hosts import HostRules, host_of
from jobrelay.net.http import CallFailed, GuardedClient, NotSent, Reply, Upload, retry_after_seconds
from jobrelay.schemas.errors import Refusal, SettingsError
from jobrelay.schemas.signing import signing_key
from jobrelay.schemas.states import is_end
from jobrelay.schemas.text import JsonText
from jobrelay.settings import Settings
from jobrelay.settings.providers import PluginSettings
from jobrelay.settings.rules import Verdict

# Polls come at least this many times within the time that a result lasts.
POLLS_PER_RETENTION = 6


class Adapter(ABC):
    """Calls raise `Rejected`, `NotNow` or `NotSent` where nothing happened. Any other `CallFailed` is uncertain.

    Only `create` and `parse` are required. The other methods say by default that the provider lacks the feature.
    """

    title: str
    traits: Traits
    api_hosts: tuple[str, ...] = ()  # These hosts may get the key, as well as the host of `base_url`.

    def __init__(self, name: str, settings: Settings) -> None:
        account, traits, timing = settings.providers[name], self.traits, settings.timing
        self.name = name
        self.account = account
        self.options = account.options if isinstance(account, PluginSettings) else {}
        self.limits = settings.limits
        self.keeps_logs = settings.kafka.keep_inputs  # Logs repeat inputs, and reach the ledger through Kafka.
        self.base_url = account.base_url or traits.base_url
        if not self.base_url:
            raise SettingsError(f"providers.{name}.base_url is missing.")
        self.api_key = account.api_key.get_secret_value() if account.api_key else ""
        self.key_headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        self.creates_per_second = account.creates_per_second or traits.creates_per_second
        self.reads_per_second = account.reads_per_second or traits.reads_per_second
        if traits.keeps_seconds:
            longest = min(timing.poll_interval_seconds_max, traits.keeps_seconds / POLLS_PER_RETENTION)
            timing = timing.model_copy(update={"poll_interval_seconds_max": longest})
        is_set_up = traits.webhooks == "per_job" or (traits.webhooks == "per_account" and bool(account.webhook_secret))
        self.policy = Policy(
            timing,
            account.deadline_seconds or traits.deadline_seconds,
            has_webhooks=is_set_up and settings.public_url is not None,
            can_read=traits.can_read,
            reads_under_model=traits.reads_under_model,
            longer_deadlines=() if account.deadline_seconds else traits.longer_deadlines,
            keeps_seconds=traits.keeps_seconds,
            tenants=settings.tenants,
            prices=PriceList(
                settings.currency, account.prices, traits.run_seconds, traits.billed_ends, traits.bills_failures_of
            ),
            limited_tenants=frozenset(settings.user_limits),
        )
        if traits.run_seconds is None and any(price.per_second for price in account.prices.values()):
            raise SettingsError(f"providers.{name}.prices has per_second, and no run time is reported. Use per_unit.")
        # The clients are separate, so that the key reaches only the API, and an output's URL never reaches the API.
        own = (host_of(self.base_url), *self.api_hosts)
        named, public, any_https = account.asset_hosts or (), traits.asset_hosts, account.asset_hosts is None
        self.is_file_host = HostRules((host for host in named if host != "*"), public).allows
        self._clients: list[GuardedClient] = []
        self._timeout_seconds = timing.call_timeout_seconds
        self.api = self.client(HostRules(own))
        self.downloads = self.client(HostRules(named, public, any_https=any_https))
        self.api_downloads = self.client(HostRules((*own, *named), public, any_https=any_https))

    # Jobs

    def check_model(self, model: str) -> None:  # noqa: B027
        """Raise `Refusal` for a name that no route of the provider takes."""

    def check_input(self, model: str, job_input: JsonText) -> None:  # noqa: B027
        """Raise `Refusal` for an input that cannot be sent."""

    def quota_of(self, model: str, job_input: JsonText) -> str | None:
        """Name the quota that a 429 for this job refers to. None means the whole account."""
        return model if self.traits.limits_per_model else None

    def lists_every_job(self, model: str) -> bool:
        """Whether `find` lists every job, so that a create that is missing from the list was never made."""
        return self.traits.list_is_complete

    def takes_file_bytes(self, model: str) -> bool:
        """Whether `create` uploads input files, so that the provider need not reach our links."""
        return False

    def is_idempotent(self, model: str) -> bool:
        """Whether the same order sent twice makes one job."""
        return False

    async def upload(self, file: InputFile) -> str:
        """Store an input file at the provider, and return its URL. Only called if `upload_bytes_max` is set."""
        raise Rejected(f"{self.title} stores no files.")

    @abstractmethod
    async def create(self, order: Order) -> Record: ...

    async def read(self, job: ProviderJob) -> Record:
        raise Rejected(f"{self.title} has no status call.")

    async def cancel(self, job: ProviderJob) -> Record | None:
        """Ask the provider to cancel. Return None to leave the outcome to the next status read or webhook."""
        raise Rejected(f"{self.title} has no cancel call, so the job runs on.")

    def where_to_find(self, model: str, job_input: JsonText | None) -> str | None:
        """Name the list in which a lost create would appear, if any. Jobs with the same name share one search."""
        return None

    async def find(self, where: str, after: datetime, before: datetime, cursor: str | None) -> Listing:
        """Return one page of that list, for the jobs created in this span."""
        return Listing([], None)

    async def live(self, job: ProviderJob) -> Live:
        record = await self.read(job)
        return replace(self.parse_live(record.payload), has_ended=is_end(record.observation.state))

    def status_stream(self, job: ProviderJob, shown: Live) -> str | None:
        """The URL of a stream that lasts until this job ends, if it has one."""
        return shown.stream_url

    async def follow_to_end(self, stream_url: str) -> None:
        """Return when that stream is over. This only brings the next status read forward."""
        async for _ in self.tokens(stream_url):
            pass

    async def tokens(self, stream_url: str) -> AsyncIterator[str]:
        """Stream a job's text as it is generated, from its start."""
        return
        yield

    async def check_key(self) -> bool | None:
        """Make one free call. Return True if the provider accepted the key, or None if it has no such call."""
        return None

    # Payloads. These are pure.

    @abstractmethod
    def parse(self, payload: bytes) -> Record:
        """Parse a webhook's body, or the payload of a record. Raises `Unreadable`."""

    def parse_live(self, payload: bytes) -> Live:
        return Live()

    def last_logs(self, payload: bytes) -> str | None:
        return last_logs(self.parse_live(payload).logs) if self.keeps_logs else None

    def with_last_logs(self, record: Record) -> Record:
        """Add the end of the logs that `parse_live` finds, if the job has failed."""
        if record.observation.state != "failed":
            return record
        return replace(record, observation=replace(record.observation, logs=self.last_logs(record.payload)))

    def redact(self, payload: bytes) -> bytes:
        """Remove the job's input and logs from a payload that `parse` has read."""
        return without_fields(payload, "input", "logs")

    def files(self, model: str, output: Any) -> list[OutputFile]:
        """The files in a decoded output, in order."""
        return find_files(output, self.is_file_host)

    # Webhooks

    async def verify(self, headers: Mapping[bytes, bytes], body: bytes, *, has_token: bool = False) -> None:
        """Raise `Refusal` unless the provider sent this webhook recently.

        `has_token` says that it came to a job's own URL, with a valid token.
        """
        if not has_token:
            raise Refusal(401, "token_required", f"{self.title} signs no webhooks, so only a job's own URL takes one.")

    async def prepare_to_verify(self) -> None:  # noqa: B027
        """Fetch what `verify` needs, ahead of the first webhook."""

    async def signing_keys(self) -> Sequence[bytes]:
        """The account's keys for Standard Webhooks, with which a forwarded webhook is signed again."""
        secrets = (it.get_secret_value() for it in self.account.webhook_secret)
        return [signing_key(secret) for secret in secrets if secret.startswith("whsec_")]

    # For subclasses

    def client(self, hosts: HostRules, timeout_seconds: float | None = None) -> GuardedClient:
        self._clients.append(GuardedClient(hosts, timeout_seconds or self._timeout_seconds))
        return self._clients[-1]

    async def exchange(
        self, method: str, url: str, body: bytes | Upload | None = None, headers: Mapping[str, str] | None = None
    ) -> Reply:
        """Call with the key, and return the reply whatever its status. A `url` with a leading slash is relative."""
        sent = {"Content-Type": "application/json", **self.key_headers, **(headers or {})}
        target = self.base_url + url if url.startswith("/") else url
        # A reply echoes the input, which may fill a whole body, and adds the result.
        return await self.api.call(method, target, sent, body, bytes_max=2 * self.limits.body_bytes_max)

    async def call(
        self, method: str, url: str, body: bytes | Upload | None = None, headers: Mapping[str, str] | None = None
    ) -> bytes:
        reply = await self.exchange(method, url, body, headers)
        if 200 <= reply.status < 300:
            return reply.body
        raise self.failure(reply)

    def failure(self, reply: Reply) -> CallFailed:
        """Read an error reply by the standard rules."""
        detail, _ = parse_error(reply.body)
        verdict = verdict_of(STANDARD_RULES, ReplyParts(reply.status, detail)) or "uncertain"
        if verdict != "hold_model" and self.refuses_account(reply.status, detail):
            verdict = "hold_account"
        return self.failure_as(verdict, reply, detail)

    def failure_as(self, verdict: Verdict, reply: Reply, detail: str) -> CallFailed:
        reason = f"{self.title} answered {reply.status}: {detail}"
        reason = reason.replace(self.api_key, "***") if self.api_key else reason
        if verdict in ("hold_account", "hold_model"):
            waits = [it for it in (parse_error(reply.body)[1], retry_after_seconds(reply.headers)) if it is not None]
            return NotNow(reason, max(waits, default=None), is_throttle=verdict == "hold_model")
        if verdict not in ("rejected", "missing"):
            return CallFailed(reason)
        first_byte = reply.body.lstrip()[:1]
        # A web page comes from a gateway, so the provider never saw the request. A 413 is final even then.
        if first_byte == b"<" and reply.status != 413:
            return NotSent(f"A gateway in front of {self.title} answered {reply.status} with a web page.")
        rejected = NoSuchJob(reason) if verdict == "missing" else Rejected(reason)
        rejected.may_be_gateways = first_byte not in (b"{", b"[", b'"') and reply.status in (403, 404, 405)
        return rejected

    def refuses_account(self, status: int, detail: str) -> bool:
        """Whether an error that the standard rules blame on the request is about the whole account."""
        return False

    def record(self, reply: bytes, about: ProviderJob | None = None) -> Record:
        """Parse a reply. One that cannot be read raises `CallFailed`, because the call's outcome is then unknown."""
        try:
            record = self.parse(reply)
        except Unreadable as error:
            raise self.unreadable(error) from None
        if about and record.observation.provider_job_id != about.id:
            raise CallFailed(f"{self.title} answered about another job.")
        return record

    def decoded(self, reply: bytes, shape: type[Shape], what: str) -> Shape:
        """Decode a reply that is not a job's record, such as a page of a list. It fails as `record` does."""
        try:
            return decoded(reply, msgspec.json.Decoder(shape).decode, what)[0]
        except Unreadable as error:
            raise self.unreadable(error) from None

    def unreadable(self, error: Unreadable) -> CallFailed:
        return CallFailed(f"The reply of {self.title} cannot be read. {error}")

    async def close(self) -> None:
        for client in self._clients:
            await client.close()
