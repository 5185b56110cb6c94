"""The clients' methods, each written once as a plan. `Client` and `AsyncClient` only carry the plans out."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from functools import update_wrapper
from typing import Any, Required, TypedDict, TypeVar, Unpack

import msgspec

from jobrelay.client import calls
from jobrelay.client.calls import Grant, JobOptions
from jobrelay.client.protocol import ApiError, Call, GroupTimeout, Plan, WaitTimeout, WaitTimer
from jobrelay.schemas.bills import Period
from jobrelay.schemas.groups import Group
from jobrelay.schemas.requests import BATCH_JOBS_MAX, KeyedJobRequest
from jobrelay.schemas.states import State
from jobrelay.schemas.usage import Budget, Dimension, Usage
from jobrelay.schemas.views import Asset, Job, Link, Receipt, Token

Method = TypeVar("Method", bound=Callable[..., Any])

# This is well under the default of `limits.body_bytes_max`.
BATCH_BYTES_MAX = 4 * 1024 * 1024


class BatchJob(JobOptions, total=False):
    """What `submit` or `submit_to_route` takes, by name."""

    provider: str
    model: str
    route: str
    input: Required[Mapping[str, Any]]


class JobFilters(TypedDict, total=False):
    """`limit` is the size of a page, so leave the loop to stop early."""

    user: str
    group: str
    state: State | Sequence[State]
    provider: str
    model: str
    route: str
    source_id: str
    action: str
    request_key: str
    provider_job_id: str
    since: datetime
    until: datetime
    tenant: str
    links: bool
    limit: int


class UsageFilters(TypedDict, total=False):
    user: str
    tenant: str


def described_as(verb: Callable[..., Any], method: Method) -> Method:
    """Give a method the name, docstring and parameters of its verb, for `help` and for mocks."""
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    update_wrapper(method, verb)
    vars(method)["__signature__"] = inspect.Signature([own, *inspect.signature(verb).parameters.values()])
    return method


# Jobs


def submit(provider: str, model: str, input: Mapping[str, Any], **options: Unpack[JobOptions]) -> Plan[Job]:
    """Record a job. The same key or source returns the same job, however often it is sent."""
    return (yield from calls.submit(provider, model, input, **options))


def submit_to_route(route: str, input: Mapping[str, Any], **options: Unpack[JobOptions]) -> Plan[Job]:
    """Record a job whose provider and model a route chooses."""
    return (yield from calls.submit_to_route(route, input, **options))


def submit_batch(jobs: Iterable[BatchJob]) -> Plan[list[Job | ApiError]]:
    """Record any number of jobs. Each place in the answer holds that job, or the error that refused it."""
    results: list[Job | ApiError] = []
    for part in _parts([_checked(place, job) for place, job in enumerate(jobs)]):
        for item in (yield from calls.create_many(part)).items:
            if problem := item.problem:
                results.append(ApiError(problem.status, problem.code, problem.detail))
            elif item.job:
                results.append(item.job)
    return results


def _checked(place: int, job: BatchJob) -> msgspec.Raw:
    """The server would refuse only the part that holds a malformed job, and so leave the batch half submitted."""
    body = msgspec.json.encode({name: value for name, value in job.items() if value is not None})
    try:
        msgspec.json.decode(body, type=KeyedJobRequest)
    except msgspec.ValidationError as error:
        raise ApiError(400, "invalid_request", f"jobs[{place}]: {error}. Nothing was submitted.") from None
    return msgspec.Raw(body)


def _parts(jobs: list[msgspec.Raw]) -> Iterator[list[msgspec.Raw]]:
    part: list[msgspec.Raw] = []
    size = 0
    for job in jobs:
        if part and (len(part) == BATCH_JOBS_MAX or size + len(job) > BATCH_BYTES_MAX):
            yield part
            part, size = [], 0
        part.append(job)
        size += len(job)
    if part:
        yield part


def run(
    provider: str,
    model: str,
    input: Mapping[str, Any],
    *,
    timeout: float | None = None,
    links: bool = False,
    **options: Unpack[JobOptions],
) -> Plan[Job]:
    """Submit a job, and return it at its end as `wait` does."""
    return _run(calls.submit(provider, model, input, **options), timeout, links)


def run_on_route(
    route: str,
    input: Mapping[str, Any],
    *,
    timeout: float | None = None,
    links: bool = False,
    **options: Unpack[JobOptions],
) -> Plan[Job]:
    """Submit a job to a route, and return it at its end as `wait` does."""
    return _run(calls.submit_to_route(route, input, **options), timeout, links)


def _run(create: Call[Job], timeout: float | None, links: bool) -> Plan[Job]:
    timer = WaitTimer(timeout)
    # The create waits too, so a quick job takes one request. Only a read gives links.
    job = yield from replace(create, wait_seconds=0 if links else timer.step_seconds())
    return job if job.finished_at and not links else (yield from _ended(job.job_id, timer, links))


def get(job_id: str, *, links: bool = False) -> Plan[Job]:
    """Read a job. With `links`, the URLs of its files need no key."""
    return (yield from calls.get(job_id, links=links))


def wait(job_id: str, timeout: float | None = None, *, links: bool = False) -> Plan[Job]:
    """Return the job at its end, whichever end that is. Raises `WaitTimeout` if the time runs out first."""
    return _ended(job_id, WaitTimer(timeout), links)


def _ended(job_id: str, timer: WaitTimer, links: bool) -> Plan[Job]:
    while not (job := (yield from calls.get(job_id, timer.step_seconds(), links=links))).finished_at:
        if timer.has_run_out:
            raise WaitTimeout(job)
    return job


def cancel(job_id: str) -> Plan[Job]:
    """Ask for a cancel. `wait` tells how the job ended."""
    return (yield from calls.steer(job_id, "cancel"))


def retry(job_id: str) -> Plan[Job]:
    """Run a failed or canceled job again, as a new job. Asking twice returns the same new job."""
    return (yield from calls.steer(job_id, "retry"))


# Files and erasure


def link(asset: Asset | str, expires_in_seconds: int = 3600) -> Plan[Link]:
    """Make a link to a file that needs no key, and expires."""
    return (yield from calls.link(_id_of(asset), expires_in_seconds))


def revoke_links(asset: Asset | str) -> Plan[Asset]:
    """Revoke every link made so far to a file."""
    return (yield from calls.revoke_links(_id_of(asset)))


def erase_job(job_id: str) -> Plan[Receipt]:
    """Erase the input, output and files of a job and its retries, for good. An open job is canceled."""
    return (yield from calls.erase_job(job_id))


def erase_upload(asset: Asset | str) -> Plan[Receipt]:
    """Erase an uploaded file."""
    return (yield from calls.erase_upload(_id_of(asset)))


def erase_user(user: str) -> Plan[Receipt]:
    """Erase all of a user's jobs and uploads."""
    return _erased(calls.erase(user=user))


def erase_source(source_id: str) -> Plan[Receipt]:
    """Erase the jobs of every version of a source."""
    return _erased(calls.erase(source_id=source_id))


def _erased(call: Call[Receipt]) -> Plan[Receipt]:
    total = yield from call
    while total.has_more:
        earlier, total = total, (yield from call)
        total.jobs_erased += earlier.jobs_erased
        total.files_erased += earlier.files_erased
    return total


def _id_of(asset: Asset | str) -> str:
    return asset.asset_id if isinstance(asset, Asset) else asset


# Groups


def get_group(group: str) -> Plan[Group]:
    """Read a group's counts by state, and its cost so far."""
    return (yield from calls.group(group))


def close_group(group: str, callback_url: str | None = None) -> Plan[Group]:
    """Let no new job join a group. It ends when its last job does."""
    return (yield from calls.close_group(group, callback_url))


def cancel_group(group: str) -> Plan[Group]:
    """Close a group, and ask for a cancel of each of its open jobs."""
    return (yield from calls.cancel_group(group))


def wait_for_group(group: str, timeout: float | None = None) -> Plan[Group]:
    """Return the group at its end, which comes only once it is closed. Raises `GroupTimeout` if the time runs out."""
    timer = WaitTimer(timeout)
    while not (now := (yield from calls.group(group, timer.step_seconds()))).ended_at:
        if timer.has_run_out:
            raise GroupTimeout(now)
    return now


# Money


def get_budget(user: str) -> Plan[Budget]:
    """Read a user's budget, and how much of it is left."""
    return (yield from calls.budget(user))


def set_budget(user: str, amount: Decimal | str | int, period: Period = "month") -> Plan[Budget]:
    """Limit what a user's jobs may cost. A job past it is refused as `budget_exceeded`."""
    return (yield from calls.set_budget(user, amount, period))


def delete_budget(user: str) -> Plan[bool]:
    """Remove a user's budget, and return whether there was one."""
    return (yield from calls.remove_budget(user)).removed


def usage(
    by: Dimension | Sequence[Dimension] = (),
    since: date | str | None = None,
    until: date | str | None = None,
    **filters: Unpack[UsageFilters],
) -> Plan[Usage]:
    """Count the jobs that ended from the day `since` and before the day `until`. The default is this month."""
    return (yield from calls.usage([by] if isinstance(by, str) else by, since, until, **filters))


# Access


def create_token(**grant: Unpack[Grant]) -> Plan[Token]:
    """Make a short-lived token with which a browser reads some jobs, or makes one upload."""
    return (yield from calls.token(**grant))


def callback_secret() -> Plan[str]:
    """Read the secret that `verify_callback` takes."""
    return (yield from calls.callback_secret()).secret
