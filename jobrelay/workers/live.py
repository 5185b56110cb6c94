"""What a running job has made so far, read from its provider while someone is watching."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from jobrelay.adapters.outputs import holds_files
from jobrelay.adapters.types import Live
from jobrelay.ledger import live
from jobrelay.ledger.database import Database
from jobrelay.lifecycle.routing import mapped_output
from jobrelay.net.tokens import scrub_text
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.text import JsonText, parse_exactly
from jobrelay.storage.base import Store, read_whole
from jobrelay.workers.account import Account

FRESH_SECONDS = 0.4
READ_SECONDS = 2
LOG_CHARS_MAX = 256 * 1024


class LiveOutputs:
    def __init__(self, database: Database, accounts: Mapping[str, Account]) -> None:
        self._database = database
        self.accounts = accounts

    async def of(self, job: JobRecord, *, fresh_seconds: float = FRESH_SECONDS) -> Live:
        """Return the live output, mapped by the job's route. If the provider cannot be read, return the last one.

        `has_ended` is set if this read was the first to see the end, which a poll is then about to record.
        """
        row, account = job.row, self.accounts.get(job.row.provider)
        if account is None or not account.adapter.traits.has_live or row.provider_job_id is None or row.finished_at:
            return Live()
        content, age_seconds = await live.latest(self._database, row.job_id)
        if not account.adapter.traits.can_read:
            return _presentable(job, account.adapter.parse_live(content)) if content else Live()
        has_ended = False
        if age_seconds > fresh_seconds:
            with suppress(JobrelayError, TimeoutError):
                async with asyncio.timeout(READ_SECONDS):
                    now = await account.if_spare(partial(account.adapter.live, account.about(job, row.provider_job_id)))
                if now:
                    if has_ended := now.has_ended and not (row.latch or account.adapter.policy.has_webhooks):
                        await account.poll_now(row.job_id)
                    now = _presentable(job, replace(now, has_ended=False))
                    await live.keep(self._database, row.job_id, len(now.output or ""), msgspec.json.encode(now))
                    content, _ = await live.latest(self._database, row.job_id)
        return replace(msgspec.json.decode(content, type=Live) if content else Live(), has_ended=has_ended)


async def whole_output(store: Store, job: JobRecord) -> JsonText | None:
    """Return an ended job's output, from the store if it was too big for the ledger.

    Links are absolute in the stored file, and relative in the ledger.
    """
    stored = next((asset for asset in job.assets if asset.position is None), None)
    return (await read_whole(store, stored.key)).decode() if stored else job.row.output


def _presentable(job: JobRecord, shown: Live) -> Live:
    """Prepare live output for a caller.

    An output that holds files is withheld until the end, because an application would keep the provider's links, which
    expire.
    """
    output = mapped_output(job.row.targets, parse_exactly(shown.output)) if shown.output else UNSET
    is_mapped = bool(job.row.targets and job.row.targets[0].output)
    return replace(
        shown,
        output=None if output is UNSET or holds_files(output) else msgspec.json.encode(output).decode(),
        logs=shown.logs and scrub_text(shown.logs[:LOG_CHARS_MAX]),
        stream_url=None if is_mapped else shown.stream_url,
    )
