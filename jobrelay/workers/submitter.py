"""The writes to a provider. By the time a handler runs, the ledger already says `sent`."""

import time

from jobrelay.adapters.base import NotNow, Rejected
from jobrelay.ledger import files
from jobrelay.ledger.claims import Claim
from jobrelay.ledger.database import Database
from jobrelay.runtime.http import CallFailed, NotSent
from jobrelay.runtime.links import LinkSigner
from jobrelay.runtime.tokens import WebhookTokens
from jobrelay.schemas import facts
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.inputs import referenced_assets, with_links
from jobrelay.schemas.rules.canceling import next_cancel
from jobrelay.schemas.settings import Settings
from jobrelay.schemas.text import JsonText
from jobrelay.workers.account import Account


class Submitter:
    def __init__(self, settings: Settings, account: Account, database: Database) -> None:
        self._database = database
        self._signer = LinkSigner(settings.secret_key.get_secret_value())
        self._account = account
        self._public_url = settings.public_url
        self._tokens = WebhookTokens(settings.secret_key.get_secret_value())

    async def create(self, claim: Claim) -> facts.Report:
        row, account = claim.job.row, self._account
        webhook_url = None
        if self._public_url:
            token = self._tokens.make(row.provider, row.job_id, row.attempt)
            webhook_url = f"{self._public_url}/webhooks/{row.provider}/{token}"
        if claim.input is None:
            return facts.CreateRefused(row.job_id, claim.lease_id, "The job has no input to send.")
        try:
            job_input = await self._with_links(row.tenant, claim.input)
        except Refusal as refusal:
            return facts.CreateRefused(row.job_id, claim.lease_id, str(refusal))
        except Unavailable as error:
            return facts.CreateNotSent(row.job_id, claim.lease_id, str(error))
        try:
            call = account.adapter.create(row.model, job_input, webhook_url)
            record = await account.heed(account.creates, call, is_probe=claim.is_probe)
        except NotNow as refusal:
            return facts.CreateNotSent(row.job_id, claim.lease_id, str(refusal), account_held=True)
        except NotSent as error:
            return facts.CreateNotSent(row.job_id, claim.lease_id, str(error))
        except Rejected as refusal:
            return facts.CreateRefused(row.job_id, claim.lease_id, str(refusal))
        except CallFailed as error:
            return facts.CreateUncertain(row.job_id, claim.lease_id, str(error))
        return facts.CreateAccepted(row.job_id, claim.lease_id, row.attempt, record.observation)

    async def _with_links(self, tenant: str, job_input: JsonText) -> JsonText:
        """Signed as the job is sent, so that no link runs out in a queue of ours."""
        asset_ids = referenced_assets(job_input)
        if not asset_ids:
            return job_input
        expires_at = int(time.time() + self._account.adapter.policy.deadline_seconds)
        found = await files.require_assets(self._database, tenant, asset_ids)
        links = {asset.asset_id: f"{self._public_url}{self._signer.path(asset, expires_at)}" for asset in found}
        return with_links(job_input, links)

    async def cancel(self, claim: Claim) -> facts.Report:
        cancel, account = next_cancel(claim.job.operations), self._account
        if cancel is None or cancel.resource_id is None:
            raise RuntimeError(f"{claim.job_id} has a cancel task and nothing to cancel")
        try:
            call = account.adapter.cancel(cancel.resource_id)
            record = await account.heed(account.reads, call, is_probe=claim.is_probe)
        except Rejected as refusal:
            return facts.CancelAnswered(claim.job_id, claim.lease_id, cancel.attempt, None, str(refusal))
        return facts.CancelAnswered(claim.job_id, claim.lease_id, cancel.attempt, record.observation)
