import pytest
from msgspec.structs import replace

from jobrelay.lifecycle import facts
from jobrelay.lifecycle.decide import decide
from jobrelay.schemas.errors import SettingsError
from jobrelay.schemas.render import asset_path
from jobrelay.settings.loading import load_settings
from tests.unit.test_copy_rules import KEPT, copy_until_ended
from tests.unit.test_decide import ASSET, JOB, POLICY, START
from tests.unit.test_settings import FILE

LINK = f'"{asset_path(ASSET.asset_id)}"'


@pytest.mark.parametrize(
    ("output", "left", "paths"),
    [
        (LINK, "null", ["$"]),
        (
            f'{{"n":1e999,"a b":[{LINK},"text"],"c":{LINK}}}',
            '{"n":1e999,"a b":[null,"text"],"c":null}',
            ['$["a b"][0]', "$.c"],
        ),
        (None, None, ["$"]),
    ],
)
def test_expired_files_show_as_lost_once_and_the_rest_stays(output, left, paths):
    job, _ = copy_until_ended(lambda _: (KEPT,))
    job = replace(job, row=replace(job.row, output=output))
    expired = decide(job, facts.FilesExpired(JOB), START, POLICY).job
    assert (expired.row.state, expired.row.output, expired.assets) == ("completed", left, ())
    assert [it.path for it in expired.row.files_lost] == paths and expired.task("sweep")
    assert decide(expired, facts.FilesExpired(JOB), START, POLICY).job == expired


@pytest.mark.parametrize(
    "periods",
    [
        "[retention]\nfiles_days = 31\njobs_days = 30",
        "[retention]\nfiles_days = 31\nhistory_days = 30",
        "[retention]\njobs_days = 30\n[tenants.acme.retention]\nfiles_days = 31",
    ],
)
def test_files_cannot_be_promised_for_longer_than_their_job(periods, tmp_path):
    (tmp_path / "settings.toml").write_text(FILE + periods)
    with pytest.raises(SettingsError, match="files go with their job"):
        load_settings(tmp_path / "settings.toml", {})
    (tmp_path / "settings.toml").write_text(FILE + periods.replace("31", "30"))
    assert load_settings(tmp_path / "settings.toml", {}).retention_of("acme").files_days == 30
