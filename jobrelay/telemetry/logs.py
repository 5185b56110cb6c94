"""Sets up the log, which hides secrets, shows each distinct error, and counts repeats instead of printing them."""

import json
import logging
import re
import threading
from collections import deque
from contextlib import nullcontext
from datetime import UTC, datetime
from typing import TextIO

from jobrelay.schemas.names import JOB_ID_PATTERN, ULID_PATTERN
from jobrelay.settings import Settings
from jobrelay.telemetry.redaction import Redactor

REPEAT_SECONDS = 10
# A message can quote a stranger's request, so one call site gets only this many distinct lines in a period.
DISTINCT_MAX = 100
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
# What differs between repeats of one error: our ids, and librdkafka's client, thread and timing.
_INCIDENTAL = re.compile(rf"{ULID_PATTERN}|\[jobrelay#\w+-\d+\] \[thrd:[^\]]*\]|\(after \d+ms[^)]*\)")
# A call that began before a reload may still log an error that quotes the secrets of that time.
_recent_settings = deque[Settings](maxlen=8)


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


class _CountingRepeats(logging.StreamHandler[TextIO]):
    """Shows each distinct warning or error at once, and the number of its repeats when the period ends.

    An outage makes every open job fail in the same words, so lines that differ only in our ids count as repeats.
    """

    def __init__(self) -> None:
        super().__init__()
        # For each call site and distinct text: how often it was repeated, and the record that would report that.
        self._seen: dict[tuple[str, int], dict[str, tuple[int, logging.LogRecord]]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if record.levelno < logging.WARNING or not self._count(record):
                super().emit(record)
        except Exception:
            self.handleError(record)

    def _count(self, record: logging.LogRecord) -> int:
        """Return how many times this period has had the line before."""
        if not self._seen:
            timer = threading.Timer(REPEAT_SECONDS, self._report_repeats)
            timer.daemon = True
            timer.start()
        seen = self._seen.setdefault((record.pathname, record.lineno), {})
        error = record.exc_info and record.exc_info[1]
        text = record.getMessage() + (f" ({type(error).__name__}: {error})" if error else "")
        kind, label = _INCIDENTAL.sub("", text), "Repeats of this line"
        if kind not in seen and len(seen) >= DISTINCT_MAX:
            kind, label = "", "Further lines from this place"
        count = seen[kind][0] + 1 if kind in seen else 0
        report = f"{label}, not shown: {count}. The last: {text}"
        seen[kind] = count, logging.LogRecord(record.name, record.levelno, "", 0, report, None, None)
        return count

    def _report_repeats(self) -> None:
        with self.lock or nullcontext():
            ended, self._seen = self._seen, {}
            for count, report in (it for seen in ended.values() for it in seen.values()):
                if count:
                    super().emit(report)

    def close(self) -> None:
        """Python calls this at exit, so the last period's counts are not lost."""
        self._report_repeats()
        super().close()


def start_logging(settings: Settings) -> None:
    if settings not in _recent_settings:
        _recent_settings.append(settings)
    handler = _CountingRepeats()
    handler.setFormatter((_Json if settings.telemetry.log_format == "json" else _Text)(Redactor(*_recent_settings)))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("jobrelay").setLevel(settings.log_level.upper())
    for library, level in LIBRARY_LEVELS.items():
        logging.getLogger(library).setLevel(logging.INFO if settings.log_level == "debug" else level)
