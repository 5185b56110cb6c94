"""What a test holds: clients that need no server, and control over the models behind them."""

from decimal import Decimal
from functools import partial
from typing import Any

import httpx
from msgspec import UNSET

from jobrelay.client.asynchronous import AsyncClient
from jobrelay.client.blocking import Client
from jobrelay.client.fake.files import URL
from jobrelay.client.fake.installation import Installation
from jobrelay.client.fake.jobs import FakeJob, Model, Sent
from jobrelay.client.fake.transport import respond
from jobrelay.client.protocol import raise_for_problem
from jobrelay.schemas.requests import TokenRequest

_API_KEY = "jr_fake"


class FakeRelay:
    """One tenant of an installation, in memory. Unless `model` says otherwise, each job completes with one PNG."""

    def __init__(self) -> None:
        self._relay = Installation()
        self._transport = httpx.MockTransport(partial(respond, self._relay))

    def client(self) -> Client:
        return Client(URL, _API_KEY, transport=self._transport)

    def async_client(self) -> AsyncClient:
        return AsyncClient(URL, _API_KEY, transport=self._transport)

    def model(self, name: str, output: Any = UNSET, *, price: Decimal | str | None = None, hold: bool = False) -> None:
        """Say what later jobs of a model or a route do.

        `output` is JSON in which `bytes` and `File` become files, or a `ModelError`, or a function of the input that
        gives either. `price` is per completed job. With `hold`, a job runs until `finish`.
        """
        model = Model(price=None if price is None else Decimal(str(price)), hold=hold)
        self._relay.models[name] = model if output is UNSET else model._replace(output=output)

    def show(self, job_id: str, *, text: str = "", logs: str = "", progress: float | None = None) -> None:
        """Add to the live output of a held job."""
        with self._relay.lock:
            job = self._running(job_id)
            job.text += text
            job.logs += logs
            job.progress = job.progress if progress is None else progress

    def finish(self, job_id: str, output: Any = UNSET) -> None:
        """End a held job, with this output or else its model's."""
        with self._relay.lock:
            job = self._running(job_id)
            self._relay.jobs.finish(job, job.model.output if output is UNSET else output)
            self._relay.advance()

    def _running(self, job_id: str) -> FakeJob:
        job = self._relay.jobs.get(job_id)
        if job.row.state != "running":
            raise ValueError(f"{job_id} is {job.row.state}. Only a job of a model with `hold=True` keeps running.")
        return job

    @property
    def sent(self) -> list[Sent]:
        """Each create that a provider would have billed, in order."""
        return list(self._relay.jobs.sent)

    @property
    def tokens(self) -> dict[str, TokenRequest]:
        """What each browser token was made for."""
        return dict(self._relay.tokens)

    def read(self, url: str) -> bytes:
        """Return the bytes behind an asset's URL or a link."""
        response = respond(self._relay, httpx.Request("GET", url))
        raise_for_problem(response)
        return response.content
