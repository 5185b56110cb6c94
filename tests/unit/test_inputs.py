import pytest
from msgspec.structs import replace

from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.inputs import with_earlier_results
from jobrelay.schemas.records import AssetRow
from tests.unit.test_decide import JOB, new_job


def test_an_output_that_became_a_file_is_not_passed_on_as_null():
    stored = AssetRow(
        asset_id="ast_1", job_id=JOB, tenant="default", position=None, key="k", content_type="", size=1, sha256=""
    )
    earlier = replace(new_job().job, assets=(stored,))
    with pytest.raises(Refusal, match="too big"):
        with_earlier_results('{"text": {"$after": "$.output"}}', [earlier], as_list=False)
    assert with_earlier_results('{"id": {"$after": "$.job_id"}}', [earlier], as_list=False) == f'{{"id":"{JOB}"}}'
