"""Logging that repeats itself rarely and never shows a secret."""

import json
import logging
import re
from datetime import UTC, datetime

from jobrelay.schemas.names import JOB_ID_PATTERN
from jobrelay.settings import Settings
from jobrelay.telemetry.redaction import Redactor

REPEAT_SECONDS = 10
# These libraries narrate their start-up at INFO, and each reconnect at WARNING or ERROR.
LIBRARY_LEVELS = {
    "aiokafka": logging.CRITICAL,
    "faust": logging.ERROR,
    "httpx": logging.WARNING,
    "mode": logging.ERROR,
    "opentelemetry": logging.ERROR,
    "psycopg": logging.WARNING,
    "urllib3": logging.ERROR,
    "uvicorn": logging.WARNING,
}

_JOB_ID = re.compile(JOB_ID_PATTERN)


class _Text(logging.Formatter):
    def __init__(self, redact: Redactor) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")
        self._redact = redact

    def format(self, record: logging.LogRecord) -> str:
        return self._redact(super().format(record))


class _Json(_Text):
    def format(self, record: logging.LogRecord) -> str:
        """Each field is redacted before it is encoded, so that a cut cannot break the JSON."""
        message = self._redact(record.getMessage())
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": message,
        }
        # Every message about a job names it, so no caller has to pass the id twice.
        if job_id := _JOB_ID.search(message):
            line["job_id"] = job_id[0]
        if record.exc_info:
            line["exception"] = self._redact(self.formatException(record.exc_info))
        return json.dumps(line)


class _Unrepeated(logging.Filter):
    """An outage makes one line fail many times a second. Show each such line once in a while."""

    def __init__(self) -> None:
        super().__init__()
        self._shown_at: dict[tuple[str, str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        origin = (record.name, record.pathname, record.lineno)
        if record.created - self._shown_at.get(origin, 0) < REPEAT_SECONDS:
            return False
        self._shown_at[origin] = record.created
        return True


def start_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter((_Json if settings.telemetry.log_format == "json" else _Text)(Redactor(settings)))
    handler.addFilter(_Unrepeated())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("jobrelay").setLevel(settings.log_level.upper())
    for library, level in LIBRARY_LEVELS.items():
        logging.getLogger(library).setLevel(logging.INFO if settings.log_level == "debug" else level)
