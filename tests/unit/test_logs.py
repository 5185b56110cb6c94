import json
import logging
import time
from urllib.parse import quote

import pytest

from jobrelay.net.tokens import WebhookTokens
from jobrelay.schemas.names import new_id
from jobrelay.settings import Settings
from jobrelay.telemetry import logs
from jobrelay.telemetry.logs import start_logging

ODD = 'quote" back\\slash é HIDDEN'
SETTINGS = {
    "secret_key": ODD,
    "database": {"url": "postgresql://u:pass%40wordHIDDEN@db/x"},
    "kafka": {"bootstrap_servers": "kafka:9092"},
    "storage": {"url": "file:///store"},
    "providers": {"a": {"kind": "replicate", "api_key": "r8_12345", "webhook_secret": ["r8_12345HIDDEN"]}},
}


@pytest.fixture
def logged(capsys):
    handlers = logging.root.handlers[:]

    def write(log_format, message, **options):
        telemetry = {"log_format": log_format, "otlp_headers": {"authorization": "Bearer collectorHIDDEN"}}
        start_logging(Settings.model_validate(SETTINGS | {"telemetry": telemetry}))
        logging.getLogger("jobrelay.x").error("%s", message, **options)
        return capsys.readouterr().err

    yield write
    logging.root.handlers[:] = handlers
    logging.captureWarnings(False)


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_no_spelling_of_a_secret_is_logged(logged, log_format):
    spellings = [ODD, json.dumps(ODD), json.dumps(ODD, ensure_ascii=False), repr(ODD), repr(ODD.encode()), quote(ODD)]
    nested = ["r8_12345HIDDEN", "collectorHIDDEN", "pass@wordHIDDEN", "redis://u:HIDDEN@other"]
    for secret in [*spellings, *nested, "whsec_HIDDEN" + "A" * 38, "jr_" + "abcd" * 16]:
        line = logged(log_format, f"before {secret} after", exc_info=ValueError(secret))
        assert "HIDDEN" not in line and "abcd" not in line, line
        assert line.count("***") == 2 and "before" in line and "after" in line


def test_a_json_line_is_one_object_that_names_its_job(logged):
    job_id = new_id("job")
    token = WebhookTokens("one").make("a", job_id, 1)
    (line,) = logged("json", f'at /{token}\n{{"level": "\ud800"}}', exc_info=KeyError("k")).splitlines()
    entry = json.loads(line)
    assert entry["message"] == f'at /{job_id}.1.scrubbed\n{{"level": "\ud800"}}'
    assert (entry["level"], entry["logger"], entry["job_id"]) == ("error", "jobrelay.x", job_id)
    assert entry["time"].endswith("+00:00") and entry["exception"] == "KeyError: 'k'"
    assert json.loads(logged("json", "no job")).keys() == {"time", "level", "logger", "pid", "message"}


def fail(message, error=None):
    logging.getLogger("jobrelay.x").error("%s", message, exc_info=error)


def lines_at_exit(capsys):
    logging.root.handlers[0].close()
    return [json.loads(line)["message"] for line in capsys.readouterr().err.splitlines()]


def test_distinct_errors_from_one_place_each_show(logged, capsys):
    logged("json", "start")
    for message, error in [("502", None), ("503", None), ("x", KeyError(1)), ("x", KeyError(2)), ("x", OSError(2))]:
        fail(message, error)
    assert lines_at_exit(capsys) == ["502", "503", "x", "x", "x"]


def test_a_flood_that_differs_in_ids_is_one_line_and_a_count(logged, capsys):
    logged("json", "start")
    ids = [new_id("job") for _ in range(1000)]
    for job_id in ids:
        fail(f"{job_id} is 100% lost with r8_12345")
    assert lines_at_exit(capsys) == [
        f"{ids[0]} is 100% lost with ***",
        f"Repeats of this line, not shown: 999. The last: {ids[-1]} is 100% lost with ***",
    ]


def test_endless_distinct_errors_are_bounded_and_hide_no_other_place(logged, capsys):
    logged("json", "start")
    for number in range(1000):
        fail(f"No provider is named {number}")
    logging.getLogger("jobrelay.x").error("elsewhere")
    *shown, other, report = lines_at_exit(capsys)
    assert (len(shown), other) == (101, "elsewhere")
    assert report == "Further lines from this place, not shown: 899. The last: No provider is named 999"


def test_the_count_shows_after_the_flood_stops_and_the_error_can_show_again(logged, capsys, monkeypatch):
    monkeypatch.setattr(logs, "REPEAT_SECONDS", 0.01)
    logged("json", "start")
    with logging.root.handlers[0].lock:  # The period cannot end between the two.
        fail("down")
        fail("down")
    text = ""
    while "not shown: 1. The last: down" not in text:
        time.sleep(0.01)
        text += capsys.readouterr().err
    fail("down")
    assert lines_at_exit(capsys) == ["down"]


def test_a_wrong_log_call_does_not_raise(logged, capsys):
    logged("json", "start")
    logging.root.handlers[0].handle(logging.makeLogRecord({"levelno": logging.ERROR, "msg": "%d", "args": ("x",)}))
    assert "Logging error" in capsys.readouterr().err
