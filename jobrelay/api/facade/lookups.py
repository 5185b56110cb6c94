"""Turns Replicate's names and ids into ours. Here every API key, even an operator's, sees only its own tenant."""

import re
from collections.abc import Mapping
from datetime import datetime

import msgspec
from msgspec import Raw

from jobrelay.adapters.outputs import replace_at, values_in
from jobrelay.adapters.replicate import TRAININGS
from jobrelay.adapters.types import Live
from jobrelay.api.facade.views import ROOT, VERSION_PATTERN, Prediction, Predictions
from jobrelay.ledger import facade, reads
from jobrelay.ledger.ledger import Ledger
from jobrelay.schemas.errors import Refusal, SettingsError
from jobrelay.schemas.identity import UNKNOWN_MODEL
from jobrelay.schemas.inputs import ASSET
from jobrelay.schemas.names import ASSET_ID_PATTERN, JOB_ID_PATTERN
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.requests import JobRequest
from jobrelay.schemas.text import parse_exactly
from jobrelay.schemas.views import ApiKey
from jobrelay.service.jobs import Jobs
from jobrelay.service.submission import Submission
from jobrelay.settings import Settings
from jobrelay.workers.account import Account
from jobrelay.workers.live import LiveOutputs

PAGE_SIZE = 100
COPY_SECONDS = 10
# A read that finds the provider's end waits this long for ours, so that an SDK need not come back for it.
END_SECONDS = 0.5

_JOB_ID = re.compile(JOB_ID_PATTERN)
_PREDICTION_ID = re.compile(r"[\w-]{1,256}", re.ASCII)
_VERSIONED = re.compile(f"(?:[^:]+:)?({VERSION_PATTERN})")


def check_facade(settings: Settings) -> None:
    if settings.facade.provider not in (None, *settings.providers):
        raise SettingsError(f"facade.provider is {settings.facade.provider}, which is not set up.")


class Facade:
    def __init__(
        self, ledger: Ledger, submission: Submission, jobs: Jobs, outputs: LiveOutputs, predictions: Predictions
    ) -> None:
        settings = self._settings = ledger.settings
        check_facade(settings)
        self._database = ledger.database
        self._submission = submission
        self._jobs = jobs
        self._outputs = outputs
        self._predictions = predictions
        self._accounts: Mapping[str, Account] = outputs.accounts
        self._routes_by_version = {it[1]: name for name in settings.routes if (it := _VERSIONED.fullmatch(name))}
        origins = "|".join(re.escape(it) for it in (settings.api_url, settings.public_url) if it)
        self._own_url = re.compile(
            rf"(?:{origins})(?:{ROOT}/files|/v1/assets|/v1/links)/({ASSET_ID_PATTERN})(?:\.\d+\.\w+/\S*)?"
        )

    def route_of(self, name: str) -> str | None:
        """The SDKs send `owner/name:version` as the bare id, so a version's id alone finds its route."""
        if name in self._settings.routes:
            return name
        versioned = _VERSIONED.fullmatch(name)
        return self._routes_by_version.get(versioned[1]) if versioned else None

    def replicate_accounts(self, tenant: str) -> list[Account]:
        """List the Replicate accounts that this tenant may use, with `facade.provider` first."""
        ours = [it for it in self._accounts.values() if it.adapter.account.kind == "replicate"]
        usable = (it for it in ours if it.adapter.account.serves(tenant))
        return sorted(usable, key=lambda it: it.name != self._settings.facade.provider)

    def destination(self, tenant: str, name: str) -> dict[str, str]:
        """The fields of a `JobRequest` that say where a model name runs."""
        if route := self.route_of(name):
            return {"route": route}
        if provider := self._settings.facade.provider:
            return {"provider": provider, "model": name}
        accounts = self.replicate_accounts(tenant)
        if len(accounts) != 1:
            detail = (
                f"No route is named {name[:140]!r}, and this tenant has {len(accounts)} Replicate accounts. "
                "Add the route, or set facade.provider."
            )
            raise Refusal(422, "route_unknown", detail)
        return {"provider": accounts[0].name, "model": name}

    def with_own_files(self, job_input: Raw) -> Raw:
        """Replace URLs of our own files with `$asset`, so that their tenant is checked and no lasting link leaks."""
        if b"ast_" not in bytes(job_input):
            return job_input
        fields = parse_exactly(job_input)
        for path, value in values_in(fields):
            if path and isinstance(value, str) and (own := self._own_url.fullmatch(value)):
                replace_at(fields, path, {ASSET: own[1]})
        return Raw(msgspec.json.encode(fields))

    async def find(self, caller: ApiKey, known_as: str, *, is_training: bool) -> JobRecord:
        """Find a job by our id, or by the id that Replicate gave it before the application moved to jobrelay."""
        job = None
        if _JOB_ID.fullmatch(known_as):
            job = (await reads.load_jobs(self._database, [known_as])).get(known_as)
        elif _PREDICTION_ID.fullmatch(known_as):
            wanted = reads.JobFilter(tenant=caller.tenant, provider_job_id=known_as)
            job_ids = await reads.list_job_ids(self._database, wanted, None, 1)
            job = await (self._jobs.load(job_ids[0]) if job_ids else self._adopt(caller, known_as, is_training))
        if job is None or job.row.tenant != caller.tenant or job.row.shadow_of:
            raise Refusal(404, "not_found", f"There is no prediction or training {known_as[:80]}.")
        return job

    async def _adopt(self, caller: ApiKey, known_as: str, is_training: bool) -> JobRecord | None:
        model = TRAININGS + UNKNOWN_MODEL if is_training else None
        for account in self.replicate_accounts(caller.tenant):
            if account.adapter.account.adopt_into != caller.tenant or caller.role == "subscriber":
                continue
            request = JobRequest(provider=account.name, model=model, provider_job_id=known_as)
            try:
                job = (await self._submission.create(caller, request, None)).job
            except Refusal as refusal:
                if refusal.code not in ("provider_job_not_found", "provider_job_taken", "job_erased"):
                    raise
            else:
                # The application may have seen this end at Replicate, so it should not now see `processing`.
                return await self._jobs.settled(job, COPY_SECONDS if job.row.latch else 0)
        return None

    async def current(self, job: JobRecord, known_as: str) -> Prediction:
        shown = await self._outputs.of(job)
        if shown.has_ended:
            job = await self._jobs.settled(job, END_SECONDS)
        elif shown == Live() and job.row.provider_job_id and not job.row.finished_at:
            # The job may have just ended and lost its partial output. An SDK that saw the output shrink would repeat
            # it.
            job = await self._jobs.load(job.row.job_id)
        if job.row.finished_at:
            return await self._predictions.ended(job, known_as)
        return await self._predictions.so_far(job, shown, known_as)

    async def page(
        self,
        owner: tuple[str, str | None],
        span: tuple[datetime | None, datetime | None],
        cursor: str | None,
        *,
        trainings: bool,
    ) -> tuple[list[Prediction], str | None]:
        """Return one page of a tenant's or a user's predictions, and the cursor of the next."""
        job_ids = await facade.prediction_ids(self._database, *owner, span, cursor, PAGE_SIZE + 1, trainings=trainings)
        found = await reads.load_jobs(self._database, job_ids[:PAGE_SIZE])
        listed = await self._predictions.listed([found[job_id] for job_id in job_ids if job_id in found])
        return listed, job_ids[PAGE_SIZE - 1] if len(job_ids) > PAGE_SIZE else None
