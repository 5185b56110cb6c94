"""Builds the order that a provider is sent from the input that a caller gave."""

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from urllib.parse import urlsplit

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.input_files import check_sizes
from jobrelay.adapters.types import InputFile, Order
from jobrelay.ledger import files, reads
from jobrelay.ledger.database import Database
from jobrelay.lifecycle.routing import mapped_input
from jobrelay.net.links import LinkSigner
from jobrelay.net.tokens import WebhookTokens
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.inputs import has_after_marks, referenced_assets, with_earlier_results, with_links
from jobrelay.schemas.names import reference
from jobrelay.schemas.records import AssetRow, JobRecord, JobRow
from jobrelay.schemas.render import file_name
from jobrelay.schemas.text import JsonText
from jobrelay.settings import Settings, is_loopback
from jobrelay.storage.base import ObjectMissing, Store
from jobrelay.workers.handed_files import HandedFiles
from jobrelay.workers.ownership import refuse_others_resources


async def resolved_input(database: Database, row: JobRow, job_input: JsonText) -> JsonText:
    """Fill in the earlier job's result, and apply the route's mapping. Files remain `$asset` marks."""
    if row.after or (row.after_all and has_after_marks(job_input)):
        found = await reads.load_jobs(database, list(row.earlier_ids))
        for job_id in row.earlier_ids:
            if job_id not in found or found[job_id].row.erased_at:
                raise Refusal(400, "earlier_job_failed", f"{job_id}, which this job comes after, is erased.")
            if found[job_id].row.state != "completed":
                raise Unavailable(f"{job_id}, which this job comes after, has not completed")
        job_input = with_earlier_results(job_input, [found[it] for it in row.earlier_ids], as_list=not row.after)
    return mapped_input(row.targets[0], job_input) if row.targets else job_input


async def load_input(database: Database, row: JobRow) -> JsonText | None:
    """Return the resolved input of a job that has been sent, or None if it has been erased."""
    with suppress(Refusal):
        if job_input := await reads.job_input(database, row.job_id):
            return await resolved_input(database, row, job_input)
    return None


async def files_to_send(
    settings: Settings, database: Database, adapter: Adapter, row: JobRow, asset_ids: list[str]
) -> list[AssetRow]:
    """Raise `Refusal` unless the tenant has each file, and there is a way to get it to the provider."""
    assets = await files.require_assets(database, row.tenant, asset_ids)
    if _must_hand_over(settings, adapter, row.model):
        sizes = {asset.asset_id: asset.size for asset in assets}
        check_sizes(adapter, [sizes[asset_id] for asset_id in asset_ids])
    return assets


def _must_hand_over(settings: Settings, adapter: Adapter, model: str) -> bool:
    is_reachable = settings.public_url and (not _is_local(settings.public_url) or _is_local(adapter.base_url))
    return not is_reachable and not adapter.takes_file_bytes(model)


def _is_local(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


async def _content(store: Store, asset: AssetRow) -> AsyncIterator[bytes]:
    try:
        async with aclosing(store.read(asset.key)) as chunks:
            async for chunk in chunks:
                yield chunk
    except ObjectMissing:
        raise Refusal(400, "asset_not_found", f"The input names {asset.asset_id}, whose content is gone.") from None


class OrderBuilder:
    def __init__(self, settings: Settings, adapter: Adapter, database: Database, store: Store) -> None:
        self._settings = settings
        self._adapter = adapter
        self._database = database
        self._store = store
        self._handed = HandedFiles(adapter)
        self._link_origin = settings.public_url or settings.api_url
        self._public_url = settings.public_url if adapter.traits.webhooks == "per_job" else None
        self._signers = [(LinkSigner(key), WebhookTokens(key)) for key in settings.secret_keys]

    async def for_attempt(self, job: JobRecord, stored_input: JsonText) -> Order:
        """Build the order. It never varies for one send, so a provider's idempotency check sees one request."""
        return await self._signed_by(*self._signers[0], job, stored_input)

    async def under_each_key(self, job: JobRecord, stored_input: JsonText) -> list[Order]:
        return [await self._signed_by(*signers, job, stored_input) for signers in self._signers]

    async def _signed_by(
        self, signer: LinkSigner, tokens: WebhookTokens, job: JobRecord, stored_input: JsonText
    ) -> Order:
        row, webhook_url = job.row, None
        if self._public_url:
            token = tokens.make(row.provider, row.job_id, row.attempt)
            webhook_url = f"{self._public_url}/webhooks/{row.provider}/{token}"
        job_input, input_files = await resolved_input(self._database, row, stored_input), {}
        adapter, links = self._adapter, {}
        if asset_ids := referenced_assets(job_input):
            # The expiry counts from the send, so that no link expires while the job is in our queue.
            expires_at = int(job.sent_at.timestamp() + adapter.policy.deadline_for(row.model))
            # Check again, because an earlier job may have added files, and a fallback may have changed the provider.
            for asset in await files_to_send(self._settings, self._database, adapter, row, asset_ids):
                link = links[asset.asset_id] = self._link_origin + signer.path(asset, expires_at)
                chunks = partial(_content, self._store, asset)
                input_files[link] = InputFile(file_name(asset), asset.content_type, asset.size, chunks)
        read_by_provider = input_files.values() if adapter.takes_file_bytes(row.model) else ()
        await refuse_others_resources(self._database, adapter, row.tenant, job_input, read_by_provider)
        if links:
            if _must_hand_over(self._settings, adapter, row.model):
                links = {it: await self._handed.url_of(it, input_files.pop(link)) for it, link in links.items()}
            job_input = with_links(job_input, links)
        wants_live = row.webhook is not None and row.webhook.wants_live
        return Order(row.model, job_input, reference(row.job_id, row.attempt), webhook_url, input_files, wants_live)
