import json
import logging
from urllib.parse import quote

import pytest

from jobrelay.net.tokens import WebhookTokens
from jobrelay.schemas.names import new_id
from jobrelay.settings import Settings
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
