"""Logging that repeats itself rarely and never shows a secret."""

import logging
import re
from collections.abc import Iterator

from pydantic import BaseModel, SecretStr

from jobrelay.runtime.tokens import scrub_text
from jobrelay.schemas.settings import Settings

REPEAT_SECONDS = 10
SECRET_CHARS_MIN = 8
# These libraries narrate their start-up at INFO, and each reconnect at WARNING or ERROR.
LIBRARY_LEVELS = {
    "aiokafka": logging.CRITICAL,
    "faust": logging.ERROR,
    "httpx": logging.WARNING,
    "mode": logging.ERROR,
    "psycopg": logging.WARNING,
    "urllib3": logging.ERROR,
    "uvicorn": logging.WARNING,
}

_URL_PASSWORD = re.compile(r"(?<=://)([^:/@\s]*):[^@\s]+@")


class _Redacting(logging.Formatter):
    def __init__(self, secrets: list[str]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        line = _URL_PASSWORD.sub(r"\1:***@", scrub_text(super().format(record)))
        for secret in self._secrets:
            line = line.replace(secret, "***")
        return line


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


def _secrets_in(value: object) -> Iterator[str]:
    if isinstance(value, SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, BaseModel):
        yield from _secrets_in(dict(value))
    elif isinstance(value, dict):
        yield from _secrets_in(tuple(value.values()))
    elif isinstance(value, tuple):
        for item in value:
            yield from _secrets_in(item)


def start_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Redacting([text for text in _secrets_in(settings) if len(text) >= SECRET_CHARS_MIN]))
    handler.addFilter(_Unrepeated())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("jobrelay").setLevel(settings.log_level.upper())
    for library, level in LIBRARY_LEVELS.items():
        logging.getLogger(library).setLevel(logging.INFO if settings.log_level == "debug" else level)
