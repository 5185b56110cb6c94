"""The callbacks here are signed by the scheme's official library."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from standardwebhooks import Webhook

from jobrelay.client.callbacks import InvalidCallback, verify_callback
from jobrelay.schemas.errors import SettingsError
from jobrelay.schemas.events import completion_event
from jobrelay.schemas.groups import Group, GroupEnd
from jobrelay.schemas.records import JobRecord, JobRow

SECRET, OTHER = "whsec_" + "ab+/" * 8, "whsec_" + "cdef" * 8
NAMES = {"tenant": "acme", "request_key": "é", "request_hash": "", "provider": "replicate", "model": "acme/painter"}
ROW = JobRow(job_id="job_1", key_kind="caller", created_at=datetime.now(UTC), state="canceled", **NAMES)
BODY = completion_event(JobRecord(ROW), "http://127.0.0.1").value


def signed(body=BODY, secrets=(SECRET,), age=0):
    at = datetime.now(UTC) - timedelta(seconds=age)
    signatures = " ".join(Webhook(it).sign("evt_1", at, body.decode()) for it in secrets)
    return {"Webhook-Id": "evt_1", "WEBHOOK-TIMESTAMP": str(int(at.timestamp())), "webhook-signature": signatures}


@pytest.mark.parametrize("body", [BODY, BODY.decode(), bytearray(BODY)], ids=type)
def test_either_signature_of_a_rotation_gives_the_event(body):
    for secret in (f"{SECRET}\n", OTHER):
        event = verify_callback(secret, signed(secrets=(OTHER, SECRET)), body)
        assert (event.id, event.data.state, event.data.request_key) == ("evt_1", "canceled", "é")


def test_a_groups_callback_gives_its_own_event():
    group = Group(group="shoot", tenant="acme", jobs=0, states={}, cost=None, closed_at=None, ended_at=None)
    event = GroupEnd(id="evt_1", subject="shoot", time=ROW.created_at, data=group)
    body = msgspec.json.encode(event)
    assert verify_callback(SECRET, signed(body), body) == event


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"secrets": [OTHER]}, "does not match"),
        ({"body": BODY + b" "}, "does not match"),
        ({"age": 600}, "300 seconds"),
        ({"age": -3600}, "300 seconds"),
        ({"secrets": []}, "webhook-signature is missing"),
    ],
)
def test_a_wrong_or_stale_signature_is_refused_by_name(changes, cause):
    with pytest.raises(InvalidCallback, match=cause):
        verify_callback(SECRET, signed(**changes), BODY)


@pytest.mark.parametrize("value", ["", "evt_2", "9" * 5000, "nan", "é\udcff"], ids=lambda it: ascii(it[:5]))
def test_a_changed_header_is_refused(value):
    for name in signed():
        with pytest.raises(InvalidCallback):
            verify_callback(SECRET, signed() | {name: value}, BODY)


def test_the_programmers_mistakes_are_named():
    with pytest.raises(TypeError, match="not a dict"):
        verify_callback(SECRET, signed(), {})
    with pytest.raises(SettingsError, match="whsec_"):
        verify_callback("jr_an_api_key", signed(), BODY)
    with pytest.raises(InvalidCallback, match="not the end of a job"):
        verify_callback(SECRET, signed(b"{}"), b"{}")
