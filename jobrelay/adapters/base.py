"""What an adapter is: a provider's protocol, put in our terms. It keeps no state about jobs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar

from msgspec import Raw, Struct

from jobrelay.adapters.outputs import OutputFile, find_files
from jobrelay.runtime.hosts import HostRules
from jobrelay.runtime.http import CallFailed, GuardedClient
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.policy import Policy
from jobrelay.schemas.settings import Settings
from jobrelay.schemas.text import JsonText


class Unreadable(JobrelayError):
    """A payload is not a record of one of this provider's jobs."""


class NotJson(Unreadable):
    pass


class Rejected(CallFailed):
    """A documented refusal of this request. Nothing was created, and sending it again would not help."""


class NoSuchJob(Rejected):
    pass


class NotNow(CallFailed):
    """A documented refusal of the whole account: throttled, out of credit, a bad key. Nothing was created."""

    def __init__(self, reason: str, retry_after_seconds: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after_seconds = retry_after_seconds


class Record(Struct, frozen=True, gc=False):
    """A provider's description of one job."""

    observation: Observation
    payload: bytes
    webhook_url: str | None = None
    input: Raw | None = None
    created_at: datetime | None = None


class Listing(Struct, frozen=True):
    records: list[Record]
    next_cursor: str | None


class Defaults(Struct, frozen=True):
    base_url: str
    asset_hosts: tuple[str, ...]
    creates_per_second: float
    reads_per_second: float
    deadline_seconds: float


class Adapter(ABC):
    """Calls raise `Rejected`, `NotNow` or `NotSent` where nothing happened. Any other `CallFailed` is uncertain."""

    defaults: ClassVar[Defaults]

    def __init__(self, name: str, settings: Settings) -> None:
        account, timeout = settings.providers[name], settings.timing.call_timeout_seconds
        self.name = name
        self.account = account
        self.limits = settings.limits
        self.base_url = account.base_url or self.defaults.base_url
        self.creates_per_second = account.creates_per_second or self.defaults.creates_per_second
        self.reads_per_second = account.reads_per_second or self.defaults.reads_per_second
        deadline_seconds = account.deadline_seconds or self.defaults.deadline_seconds
        self.policy = Policy(settings.timing, deadline_seconds, has_webhooks=settings.public_url is not None)
        # Two clients, so that the key can reach the API's host and no other.
        self.api = GuardedClient(HostRules.only_host_of(self.base_url), timeout)
        named = account.asset_hosts
        hosts = HostRules(public=self.defaults.asset_hosts) if named is None else HostRules(named)
        self.downloads = GuardedClient(hosts, timeout)

    @abstractmethod
    def check_model(self, model: str) -> None:
        """Raise `Refusal` for a name that no route of the provider takes."""

    @abstractmethod
    async def create(self, model: str, job_input: JsonText, webhook_url: str | None) -> Record: ...

    @abstractmethod
    def parse(self, payload: bytes) -> Record:
        """Pure. Raises `Unreadable`."""

    @abstractmethod
    def redact(self, payload: bytes) -> bytes:
        """Pure. A payload that `parse` has read, without the job's input and logs."""

    def files(self, output: Any) -> list[OutputFile]:
        """Pure. The files in a decoded output, in order."""
        return find_files(output)

    @abstractmethod
    async def read(self, provider_job_id: str) -> Record: ...

    @abstractmethod
    async def cancel(self, provider_job_id: str) -> Record: ...

    @abstractmethod
    async def find(self, after: datetime, before: datetime, cursor: str | None) -> Listing:
        """One page of the account's jobs that were created in this span."""

    @abstractmethod
    async def verify(self, headers: Mapping[bytes, bytes], body: bytes) -> None:
        """Raise `Refusal` unless the provider sent this webhook, and recently."""

    @abstractmethod
    async def prepare_to_verify(self) -> None:
        """Fetch what `verify` needs, ahead of the first webhook."""

    async def close(self) -> None:
        await self.api.close()
        await self.downloads.close()
