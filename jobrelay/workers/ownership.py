"""Keeps tenants that share a provider's account from naming what each other's jobs made there."""

import re
from collections.abc import Collection, Iterable

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.replicate import TRAININGS
from jobrelay.adapters.types import InputFile
from jobrelay.ledger import reads
from jobrelay.ledger.database import Database
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.escapes import with_plain_words
from jobrelay.schemas.text import JsonText
from jobrelay.settings.facade import FacadeSettings

# This much of a file's chunk is read again with the next, so that no id is cut in two, even if it is all escapes.
OVERLAP_BYTES = 2048
IDS_AT_ONCE = 2000


def refuse_others_models(facade: FacadeSettings, tenant: str, model: str) -> None:
    """A training names two models: its trainer, and its destination."""
    for name in model.removeprefix(TRAININGS).split("?destination=") if facade.model_prefixes else ():
        if facade.tenant_of_model(name) not in (None, tenant):
            raise Refusal(403, "resource_of_another_tenant", f"The model {name} is another tenant's.")


async def refuse_others_resources(
    database: Database, adapter: Adapter, tenant: str, job_input: JsonText, files: Iterable[InputFile] = ()
) -> None:
    """An id that no job made passes, because the account's owner may have made it outside jobrelay."""
    if adapter.traits.resource_id is None:
        return
    named = re.compile(rf'" *({adapter.traits.resource_id})'.encode())

    async def check(ids: Collection[bytes]) -> None:
        wanted = [it.decode() for it in ids]
        for start in range(0, len(wanted), IDS_AT_ONCE):
            if found := await reads.resource_of_another_tenant(database, tenant, wanted[start : start + IDS_AT_ONCE]):
                detail = f"The input names {found}, which belongs to another tenant's job. Nothing was sent."
                raise Refusal(403, "resource_of_another_tenant", detail)

    await check(set(named.findall(with_plain_words(job_input.encode()))))
    for file in files:
        text = b""
        async for chunk in file.chunks():
            text = text[-OVERLAP_BYTES:] + chunk
            await check(set(named.findall(with_plain_words(text))))
