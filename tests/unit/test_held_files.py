"""Which of a misread job's files its correction takes. A wrong one would be worse than none."""

import json

import pytest
from msgspec.structs import replace

from jobrelay.adapters.outputs import find_files
from jobrelay.finalizer.held import held_files
from jobrelay.schemas.records import JobRecord, LostFile, ReviewRow, Target
from jobrelay.settings import StorageSettings
from jobrelay.storage.base import one_chunk
from jobrelay.storage.open import open_store
from tests.unit.test_decide import ASSET, JOB, START, new_job

A, B, C = (f"https://files.test/get.png?id={name}" for name in "abc")
FIRST_ONLY = (Target("p", "m", output='{"image":"$[0]"}'),)


class Adapter:
    def files(self, model, output):
        return find_files(output)


@pytest.fixture
async def store(tmp_path):
    store = open_store(StorageSettings(url=tmp_path.as_uri()))
    await store.prepare()
    yield store
    await store.close()


def original(stored, count, logged=None, **fields):
    row = replace(new_job().job.row, provider_status="succeeded", output=json.dumps(stored), **fields)
    review = ReviewRow(
        **dict.fromkeys(("review_id", "tenant", "subject", "detail"), ""),
        job_id=JOB,
        reason="replay_differs",
        attempt=1,
        candidates=(),
        recommended="bind",
        opened_at=START,
        logged_output=logged and json.dumps(logged),
    )
    assets = tuple(replace(ASSET, asset_id=f"ast_{it}", position=it) for it in range(count))
    return JobRecord(row, reviews=(review,), assets=assets)


async def taken(store, job, output, status="succeeded"):
    held = await held_files(store, Adapter(), job, replace(job.row, provider_status=status), output, 64)
    return {path: asset.position for path, asset in held.items()}


async def test_a_file_is_followed_by_its_link_into_another_shape(store):
    job = original(["/v1/assets/ast_0", None, "/v1/assets/ast_1"], 2, logged=[A, B, C])
    assert await taken(store, job, {"c": C, "b": B, "twice": [A, A]}) == {("c",): 1, ("twice", 0): 0, ("twice", 1): 0}


async def test_a_preview_is_not_taken_for_the_result_in_its_place(store):
    for logged in (None, [A]):
        job = original(["/v1/assets/ast_0"], 1, logged)
        assert await taken(store, job, [B], status="later") == {}


async def test_files_that_a_mapping_hides_are_taken_only_if_all_are_accounted_for(store):
    stored, lost = {"image": "/v1/assets/ast_0"}, (LostFile("$[1]", "output_expired", ""),)
    assert await taken(store, original(stored, 2, targets=FIRST_ONLY, files_lost=lost), [A, B, C]) == {(0,): 0, (2,): 1}
    assert await taken(store, original(stored, 2, targets=FIRST_ONLY), [A, B, C]) == {(0,): 0}


async def test_an_output_too_big_for_the_ledger_is_read_from_the_store(store):
    job = original(None, 1)
    job = replace(job, assets=(*job.assets, replace(ASSET, position=None, key="assets/document")))
    assert await taken(store, job, [A]) == {}
    await store.put("assets/document", one_chunk(b'["https://relay.test/v1/assets/ast_0"]'), "application/json")
    assert await taken(store, job, [A]) == {(0,): 0}
