"""Runs every check of one subject at once, each with a simulator and an account of its own."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Literal, Self

import msgspec

from jobrelay.client import AsyncClient
from jobrelay.conformance import job_checks, output_checks, webhook_checks
from jobrelay.conformance.subjects import Subject
from jobrelay.conformance.trial import CheckFailed, DoesNotApply, Trial, expect
from jobrelay.kafka.reader import read_topics
from jobrelay.kafka.topics import COMPLETIONS, topic
from jobrelay.schemas.events import Completion
from jobrelay.settings import KafkaSettings, Settings
from jobrelay.sim.faults import Faults
from jobrelay.sim.toml import as_toml

WAIT_SECONDS = 30
CHECKS: dict[str, Callable[[Trial], Awaitable[None]]] = {
    check.__name__: check
    for check in (
        job_checks.plain_job,
        job_checks.failed_job,
        webhook_checks.signatures,
        webhook_checks.unsigned_webhooks,
        webhook_checks.duplicates,
        webhook_checks.reordering,
        webhook_checks.lost_webhooks,
        job_checks.lost_create,
        job_checks.lost_create_in_silence,
        job_checks.throttled_create,
        job_checks.failing_reads,
        job_checks.refused_request,
        job_checks.refused_account,
        job_checks.cancel,
        job_checks.cancel_races,
        job_checks.expired_files,
        output_checks.presigned_links,
        output_checks.file_names,
        output_checks.one_file_gone,
        output_checks.files_missing_at_first,
        output_checks.job_missing_at_first,
        output_checks.trickling_download,
        output_checks.links_in_answers,
        output_checks.text_like_a_file,
        output_checks.odd_values,
        job_checks.unknown_statuses_and_fields,
    )
}
# Waits are shortened. Polls beside webhooks stay rare, since they would hide a webhook that does not work.
TIMING = {
    "poll_first_seconds": 0.1,
    "poll_first_with_webhooks_seconds": 600,
    "proof_grace_seconds": 1,
    "missing_grace_seconds": 3,
    "call_timeout_seconds": 5,
}
RATES = {"creates_per_second": 1000, "reads_per_second": 1000}


class Result(msgspec.Struct, frozen=True):
    check: str
    outcome: Literal["passed", "failed", "not_applicable"]
    detail: str = ""


class Suite:
    """Runs every check. Its simulators serve inside an `async with` block."""

    def __init__(self, subject: Subject, wait_seconds: float = WAIT_SECONDS) -> None:
        # There are enough slots that a create is refused only when a check asks for that.
        self._sims = {name: subject(Faults(slots=10)) for name in CHECKS}
        self._wait_seconds = wait_seconds
        self._cleanup = AsyncExitStack()

    async def __aenter__(self) -> Self:
        for sim in self._sims.values():
            await self._cleanup.enter_async_context(sim)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._cleanup.aclose()

    def settings_file(self) -> str:
        """Return the installation's settings, except for its servers and `public_url`."""
        accounts = {name: RATES | sim.account() for name, sim in self._sims.items()}
        return f"timing = {as_toml(TIMING)}\nproviders = {as_toml(accounts)}\n"

    async def run(self, settings: Settings, client: AsyncClient) -> list[Result]:
        """`client` has an operator's key."""
        trials = [Trial(sim, name, client, settings.api_url, self._wait_seconds) for name, sim in self._sims.items()]
        results = await asyncio.gather(
            *(_result(it, CHECKS[it](trial)) for it, trial in zip(CHECKS, trials, strict=True))
        )
        jobs = await asyncio.gather(*(client.get(job_id) for trial in trials for job_id in trial.job_ids))
        ends = {(job.job_id, str(job.state)) for job in jobs if job.finished_at}
        return [*results, await _result("announced_once", self._announced_once(settings.kafka, ends))]

    async def _announced_once(self, kafka: KafkaSettings, ends: set[tuple[str, str]]) -> None:
        def announced() -> Counter[tuple[str, str]]:
            records = read_topics(kafka, [topic(kafka, COMPLETIONS)])
            jobs = (msgspec.json.decode(record.value() or b"", type=Completion).data for record in records)
            return Counter((job.job_id, job.state) for job in jobs)

        if not ends:
            raise CheckFailed("No job ended")
        give_up_at = time.monotonic() + self._wait_seconds
        while ends.difference(events := await asyncio.to_thread(announced)) and time.monotonic() < give_up_at:
            await asyncio.sleep(0.1)
        expect("Ends without exactly one completion event", {it: events[it] for it in ends if events[it] != 1}, {})


async def _result(name: str, check: Awaitable[None]) -> Result:
    try:
        await check
    except DoesNotApply as reason:
        return Result(name, "not_applicable", str(reason))
    except CheckFailed as failure:
        return Result(name, "failed", str(failure))
    except Exception as error:  # A simulator under development may raise anything.
        return Result(name, "failed", f"{type(error).__name__}: {error}")
    return Result(name, "passed")
