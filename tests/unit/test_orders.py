"""A job whose input file cannot be read is refused, and never left in doubt."""

from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from jobrelay.adapters.registry import open_adapters
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import new_id
from jobrelay.settings.loading import load_settings
from jobrelay.storage.open import open_store
from jobrelay.workers.orders import OrderBuilder
from tests.unit.test_decide import ASSET, new_job


@pytest.mark.parametrize(("provider", "model"), [("openai", "batch"), ("runpod", "endpoint")])
async def test_a_file_that_the_store_has_lost_refuses_its_job_before_any_call(tmp_path, provider, model):
    """One provider's files are searched for other tenants' ids, and the other's are put inside the input."""
    variables = {
        "JOBRELAY_SECRET_KEY": "a key for tests, and for nothing else",
        "JOBRELAY_DATABASE__URL": "postgresql://nowhere",
        "JOBRELAY_KAFKA__BOOTSTRAP_SERVERS": "127.0.0.1:1",
        "JOBRELAY_STORAGE__URL": tmp_path.as_uri(),
        f"JOBRELAY_PROVIDERS__{provider.upper()}__API_KEY": "key",
    }
    settings, asset = load_settings(None, variables), replace(ASSET, asset_id=new_id("ast"))
    store, job = open_store(settings.storage), new_job().job
    job.row.model = model

    async def rows(statement, **_):
        return [(msgspec.json.encode(asset),)] if statement == "assets" else []

    await store.prepare()
    orders = OrderBuilder(settings, open_adapters(settings)[provider], SimpleNamespace(rows=rows), store)
    with pytest.raises(Refusal, match=f"{asset.asset_id}, whose content is gone"):
        await orders.for_attempt(job, f'{{"file": {{"$asset": "{asset.asset_id}"}}}}')
    await store.close()
