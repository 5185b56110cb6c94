import uuid

import pytest

from jobrelay.settings import StorageSettings
from jobrelay.storage.open import open_store


@pytest.fixture
def bucket():
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
async def store_at():
    """Opens stores from settings, and closes them after the test."""
    stores = []

    def opened(**fields):
        stores.append(open_store(StorageSettings(**fields)))
        return stores[-1]

    yield opened
    for store in stores:
        await store.close()
