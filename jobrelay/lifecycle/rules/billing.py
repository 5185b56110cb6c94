"""What a job costs. Each provider job that it made has one bill, however often that job is reported.

`watch` runs after every fact, so no other rule has to remember the totals. A bill that is still open at the job's end
is followed by status reads, since a provider job may outlive its job.
"""

from decimal import Decimal

from msgspec.structs import replace

from jobrelay.lifecycle import pricing
from jobrelay.lifecycle.draft import Draft
from jobrelay.lifecycle.facts import Polled
from jobrelay.schemas.bills import ZERO, Bill, Billing
from jobrelay.schemas.observation import FORGOTTEN, Observation
from jobrelay.schemas.records import JobRow, Operation, Task
from jobrelay.schemas.states import RESENDS_MAX, is_end

BILLS_MAX = 50


def observe(job: Draft, attempt: int, seen: Observation, *, is_read: bool = False) -> None:
    """Record what the provider says of a provider job that this attempt made."""
    billing = job.row.billing or (Billing(job.policy.prices.currency) if seen.cost else None)
    create = job.operations.get(("create", attempt))
    if billing is None or (create and create.borrowed):
        return
    bills = {bill.provider_job_id: bill for bill in billing.bills}
    bill = bills.get(seen.provider_job_id) or Bill(seen.provider_job_id, attempt)
    if bill.amount is None and bill.before_files is None and is_end(seen.state) and (is_read or not seen.partial):
        quote = billing.quote(job.row.provider, job.row.model)
        bill = replace(bill, is_read=is_read or bill.is_read)
        if (stated := pricing.as_amount(seen.cost)) is not None:
            bill = replace(bill, amount=stated, basis="provider")
        elif quote and seen.status != FORGOTTEN and not seen.is_empty_success:
            amount = pricing.amount_for(quote, seen.state, seen.metrics)
            has_files = quote.per_file and seen.state in quote.fixed_ends
            bill = replace(bill, before_files=amount) if has_files else replace(bill, amount=amount)
    if bill.provider_job_id in bills or len(bills) < BILLS_MAX:
        job.row.billing = replace(billing, bills=tuple((bills | {bill.provider_job_id: bill}).values()))


def read_again(job: Draft, result: Observation | None) -> None:
    """The job's end was misread, and so was its bill. With no `result` from the log, a status read settles it."""
    row, billing = job.row, job.row.billing
    if billing is None or row.latch is None:
        return
    bills = (
        Bill(it.provider_job_id, it.attempt) if it.provider_job_id == row.provider_job_id else it
        for it in billing.bills
    )
    row.billing = replace(billing, bills=tuple(bills))
    if result:
        observe(job, row.attempt, result)
    if files := sum(asset.position is not None for asset in job.assets):
        count_files(job, files + len(row.files_lost or ()))


def count_files(job: Draft, count: int) -> None:
    """The output of the job's own provider job has this many files."""
    row, billing = job.row, job.row.billing
    if billing and (quote := billing.quote(row.provider, row.model)):
        bills = (
            replace(bill, amount=bill.before_files + count * quote.per_file, before_files=None)
            if bill.before_files is not None and bill.provider_job_id == row.provider_job_id
            else bill
            for bill in billing.bills
        )
        row.billing = replace(billing, bills=tuple(bills))


def _may_be_billed(create: Operation) -> bool:
    """It was sent, and neither its provider job nor its absence is known."""
    return create.kind == "create" and create.resource_id is None and (create.state == "sent" or bool(create.doubt))


def watch(job: Draft) -> None:
    row = job.row
    if row.billing is None and row.finished_at != job.now:
        return
    create = job.create
    is_free = create.borrowed or (create.resource_id is None and not _may_be_billed(create))
    if row.billing is None and not (is_free and row.attempt == 1):
        return
    billing = row.billing or Billing(job.policy.prices.currency)
    own = next((bill for bill in billing.bills if bill.provider_job_id == create.resource_id), None)
    unknown = sum(bill.amount is None for bill in billing.bills) + sum(map(_may_be_billed, job.operations.values()))
    if not job.ended and own is None:
        unknown = max(unknown + is_free, sends_max(row))
    billing = replace(billing, held=billing.billed + unknown * reserve(row, billing))
    if job.ended:
        cost = billing.billed if is_free or (own and own.amount is not None) else None
        announced = (cost or ZERO) if billing.announced is None and row.finished_at == job.now else billing.announced
        billing = replace(billing, cost=cost, announced=announced or ZERO)
        if "poll" not in job.tasks and job.policy.can_read and open_bill(billing):
            job.schedule("poll", job.after(job.policy.timing.poll_first_seconds))
    row.billing = billing


def sends_max(row: JobRow) -> int:
    """How many bills a job may run up without a person's decision."""
    return RESENDS_MAX + 1 if row.if_uncertain == "resend" else 1


def reserve(row: JobRow, billing: Billing) -> Decimal:
    """The most that one bill is expected to be, wherever the job may yet be sent."""
    places = {(row.provider, row.model), *((it.provider, it.model) for it in row.fallbacks)}
    return max((it.reserve or ZERO for it in billing.quotes if (it.provider, it.model) in places), default=ZERO)


def open_bill(billing: Billing | None) -> Bill | None:
    return next((bill for bill in billing.bills if bill.is_open), None) if billing else None


def polled(job: Draft, task: Task, fact: Polled) -> None:
    """A status read after the job's end. Reading stops at the provider job's end, or at the account's deadline."""
    row, billing = job.row, job.row.billing
    if billing is None or (bill := open_bill(billing)) is None:
        job.drop("poll")
        return
    seen = fact.observation
    is_past_hope = (job.now - (row.finished_at or job.now)).total_seconds() >= job.policy.deadline_for(row.model)
    if seen and is_end(seen.state):
        observe(job, bill.attempt, seen, is_read=True)
        job.drop("poll")
    elif is_past_hope:
        row.billing = replace(billing, bills=tuple(replace(it, is_read=True) for it in billing.bills))
        job.drop("poll")
    else:
        job.retry_later(task, fact.error)
