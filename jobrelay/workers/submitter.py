"""The writes to a provider. By the time a handler runs, the ledger already says `sent`."""

import time

from jobrelay.adapters.types import NotNow, Rejected
from jobrelay.ledger import reads
from jobrelay.ledger.claims import Claim
from jobrelay.ledger.database import Database
from jobrelay.lifecycle import facts
from jobrelay.lifecycle.rules.canceling import next_cancel
from jobrelay.net.http import BodyUnavailable, CallFailed, NotSent
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.states import ErrorCode
from jobrelay.schemas.text import clean_message
from jobrelay.workers.account import Account
from jobrelay.workers.orders import OrderBuilder


class Submitter:
    def __init__(self, account: Account, orders: OrderBuilder, database: Database) -> None:
        self._account = account
        self._orders = orders
        self._database = database

    async def create(self, claim: Claim) -> facts.Report:
        row, account, lease = claim.job.row, self._account, (claim.job_id, claim.lease_id)
        if claim.input is None:
            return facts.CreateRefused(*lease, "The job has no input to send.")
        try:
            # A job that is sent although it is superseded has been through review.
            earlier = () if row.superseded else row.earlier_ids
            if earlier and (stale := await reads.superseded_in_chain(self._database, earlier)):
                return facts.EarlierJobSuperseded(*lease, stale)
            order = await self._orders.for_attempt(claim.job, claim.input)
        except Refusal as refusal:
            return _refused(claim, refusal)
        except Unavailable as error:
            return facts.CreateNotSent(*lease, str(error))
        except NotSent as error:  # An input file was not uploaded.
            return facts.CreateNotSent(*lease, str(error), by_provider=True)
        # A lookup takes it that a create leaves within one timeout of its claim, even if its process was frozen.
        if time.monotonic() - claim.claimed_at > account.adapter.policy.timing.call_timeout_seconds / 2:
            return facts.CreateNotSent(*lease, "Its submitter stalled before the call.")
        quota = account.adapter.quota_of(order.model, order.input)
        try:
            record = await account.create(order, quota, claim.probe)
        except Refusal as refusal:
            return _refused(claim, refusal)
        except BodyUnavailable as error:
            return facts.CreateNotSent(*lease, str(error))
        except NotNow as refusal:
            return facts.CreateNotSent(*lease, str(refusal), account_held=True, by_provider=True, quota=quota)
        except NotSent as error:
            return facts.CreateNotSent(*lease, str(error), by_provider=True)
        except Rejected as refusal:
            return facts.CreateRefused(*lease, str(refusal))
        except CallFailed as error:
            return facts.CreateUncertain(*lease, str(error))
        return facts.CreateAccepted(*lease, row.attempt, record.observation, row.provider)

    async def cancel(self, claim: Claim) -> facts.Report:
        cancel, account = next_cancel(claim.job.operations), self._account
        if cancel is None or cancel.resource_id is None:
            raise RuntimeError(f"{claim.job_id} has a cancel task and nothing to cancel")
        try:
            call = account.adapter.cancel(account.about(claim.job, cancel.resource_id, cancel.attempt))
            record = await account.call(account.reads, call, claim.probe)
        except Rejected as refusal:
            return facts.CancelAnswered(claim.job_id, claim.lease_id, cancel.attempt, None, str(refusal))
        return facts.CancelAnswered(
            claim.job_id, claim.lease_id, cancel.attempt, record.observation if record else None
        )


def _refused(claim: Claim, refusal: Refusal) -> facts.CreateRefused:
    """By us or by the adapter, before any whole call."""
    code: ErrorCode = "earlier_job_failed" if refusal.code == "earlier_job_failed" else "provider_rejected"
    return facts.CreateRefused(claim.job_id, claim.lease_id, clean_message(str(refusal)), code)
