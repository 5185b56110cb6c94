"""The fake's rules for keys, chains, groups, retries and erasure."""

import base64
import os
import threading
from datetime import UTC, datetime
from typing import get_args

from msgspec.structs import replace

from jobrelay.client.fake.files import TENANT, Files
from jobrelay.client.fake.jobs import CURRENCY, FakeJob, Jobs, Model
from jobrelay.client.fake.spending import Spending, known_costs
from jobrelay.schemas import inputs
from jobrelay.schemas.bills import ZERO, Billing, money
from jobrelay.schemas.errors import JobrelayError, Refusal
from jobrelay.schemas.groups import Group
from jobrelay.schemas.new_rows import check_same_request, erased, requested_row, successor_row
from jobrelay.schemas.records import AssetRow, JobError, JobRow
from jobrelay.schemas.requests import JobRequest, TokenRequest
from jobrelay.schemas.states import State
from jobrelay.schemas.views import Cost, Receipt

ROUTED_PROVIDER = "fake"


class Installation:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.files = Files()
        self.jobs = Jobs(self.files)
        self.spending = Spending(self.jobs)
        self.models: dict[str, Model] = {}
        self.tokens: dict[str, TokenRequest] = {}
        self.callback_secret = f"whsec_{base64.b64encode(os.urandom(24)).decode()}"
        self._by_key: dict[tuple[str, str], FakeJob] = {}
        self._closed_at: dict[str, datetime] = {}
        self._ended_at: dict[str, datetime] = {}

    def create(self, request: JobRequest, key: str | None) -> tuple[FakeJob, bool]:
        """Return the key's job, and whether it is new."""
        row, job_input = requested_row(TENANT, request, key)
        if job_input is None:
            raise JobrelayError("FakeRelay does not have POST /v1/jobs with a provider_job_id: it adopts nothing.")
        if row.route:
            row.provider, row.model = ROUTED_PROVIDER, row.route
        return self._record(row, job_input)

    def retry(self, old: FakeJob) -> tuple[FakeJob, bool]:
        if old.row.erased_at:
            raise erased(old.row.job_id)
        if not old.row.is_retryable:
            raise Refusal(409, "not_retryable", f"Only a failed or canceled job is retried; this is {old.row.state}.")
        row = successor_row(old.row, "retry")
        row.after = row.after and self._latest_try(row.after).row.job_id
        if row.after_all:
            earlier = () if row.after_all.group else row.after_all.jobs
            row.after_all = replace(row.after_all, jobs=tuple(self._latest_try(it).row.job_id for it in earlier))
        return self._record(row, old.input)

    def _latest_try(self, job_id: str) -> FakeJob:
        retry = self._by_key.get(("retry", f"retry:{job_id}"))
        return self._latest_try(retry.row.job_id) if retry else self.jobs.get(job_id)

    def _record(self, row: JobRow, job_input: str) -> tuple[FakeJob, bool]:
        if known := self._by_key.get((row.key_kind, row.request_key)):
            check_same_request(known.row, row)
            return known, False
        self._check(row, job_input)
        users = {job.row.user for job in self._earlier(row)}
        row.user = row.user or (users.pop() if len(users) == 1 else None)
        job = FakeJob(row, job_input, self.models.get(row.model, Model()))
        left = self.spending.left_after(row, job.model.price)
        if job.model.price is not None:
            row.billing = Billing(CURRENCY, held=job.model.price, budget_left=left)
        self._by_key[row.key_kind, row.request_key] = job
        self.jobs.add(job)
        if row.source_id:
            self._mark_superseded(row)
        return job, True

    def _check(self, row: JobRow, job_input: str) -> None:
        inputs.check_after_marks(job_input, has_after=bool(row.after or row.after_all))
        for asset_id in inputs.referenced_assets(job_input):
            self.files.get(asset_id, status_if_missing=400)
        if unknown := [it for it in row.earlier_ids if it not in self.jobs.all]:
            raise Refusal(400, "earlier_job_not_found", f"`after` names {unknown[0]}, and there is no such job.")
        if row.after_all and (group := row.after_all.group) and group not in self._closed_at:
            raise Refusal(409, "group_open", f"`after` names the group {group!r}, which is not closed. Close it first.")
        if row.group in self._closed_at and row.retry_of is None:
            raise Refusal(409, "group_closed", f"The group {row.group!r} is closed, and takes no new job.")

    def _mark_superseded(self, new: JobRow) -> None:
        rows = (job.row for job in self.jobs.all.values())
        versions = [row for row in rows if (row.source_id, row.action) == (new.source_id, new.action)]
        highest = max(row.source_version or 0 for row in versions)
        for row in versions:
            row.superseded = row.source_version != highest

    def _earlier(self, row: JobRow) -> list[FakeJob]:
        """Of a group, the latest try of each request, in the order of their keys."""
        if row.after_all is None or row.after_all.group is None:
            return [self.jobs.get(it) for it in row.earlier_ids]
        first_tries = [job.row for job in self.members(row.after_all.group) if job.row.retry_of is None]
        return [self._latest_try(it.job_id) for it in sorted(first_tries, key=lambda it: it.request_key)]

    def advance(self) -> None:
        """Move every job as far as it can go. An earlier job is always older, so one pass does a whole chain."""
        for job in list(self.jobs.open.values()):
            row = job.row
            if row.finished_at:  # A model's function has ended it.
                continue
            if row.deadline_at and datetime.now(UTC) >= row.deadline_at:
                self.jobs.end(job, "failed", JobError("deadline_exceeded", "The job's deadline has passed."))
            elif job.sent is None:
                self._send_if_due(job)

    def _send_if_due(self, job: FakeJob) -> None:
        after_all, earlier = job.row.after_all, self._earlier(job.row)
        usable = [it for it in earlier if it.row.state == "completed" and not it.row.erased_at]
        lost = [it.row for it in earlier if it.row.finished_at and it not in usable]
        if after_all and after_all.group and not self.group(after_all.group).ended_at:
            return
        if lost and not (after_all and after_all.allow_failures and usable):
            message = f"{lost[0].job_id}, which this job comes after, is not completed. Nothing was sent."
            self.jobs.end(job, "failed", JobError("earlier_job_failed", message))
        elif len(usable) + len(lost) == len(earlier):
            if after_all:
                job.row.after_all = replace(after_all, jobs=tuple(it.row.job_id for it in usable))
            self.jobs.send(job, usable)

    def members(self, group: str) -> list[FakeJob]:
        if members := [job for job in self.jobs.all.values() if job.row.group == group]:
            return members
        raise Refusal(404, "group_not_found", f"No job has the group {group!r}.")

    def close_group(self, group: str) -> None:
        self.members(group)
        self._closed_at.setdefault(group, datetime.now(UTC))

    def group(self, group: str) -> Group:
        rows = [job.row for job in self.members(group)]
        ended = [row for row in rows if row.finished_at]
        if group in self._closed_at and len(ended) == len(rows):
            self._ended_at.setdefault(group, datetime.now(UTC))
        costs = known_costs(ended)
        return Group(
            group=group,
            tenant=TENANT,
            jobs=len(rows),
            states={state: sum(row.state == state for row in rows) for state in get_args(State)},
            cost=Cost(money(sum(costs, ZERO)), CURRENCY, "price_list") if ended and len(costs) == len(ended) else None,
            closed_at=self._closed_at.get(group),
            ended_at=self._ended_at.get(group),
        )

    def erase(self, jobs: list[FakeJob], uploads: list[AssetRow]) -> Receipt:
        """Every try of a request is erased with it."""
        requests = {self._latest_try(job.row.job_id).row.job_id for job in jobs}
        whole = [job for job in self.jobs.all.values() if not job.row.erased_at]
        tries = [job for job in whole if self._latest_try(job.row.job_id).row.job_id in requests]
        files = [*uploads, *(asset for job in tries for asset in job.assets)]
        for asset in files:
            self.files.erase(asset)
        for job in tries:
            self.jobs.erase(job)
        return Receipt(jobs_erased=len(tries), files_erased=len(files), kafka_copies_expire_at=datetime.now(UTC))
