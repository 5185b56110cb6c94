"""The webhook URLs of jobs that others create: how we make them, what they say of a job, and how they are forgotten.

An account has one bare URL, and any number whose token names a tenant and a user. The token is signed, so it needs no
database. The query is the application's own, and may hold its secrets.
"""

import logging
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from urllib.parse import parse_qsl, urlencode

import msgspec

from jobrelay.adapters import payloads
from jobrelay.adapters.base import Adapter
from jobrelay.adapters.types import Record
from jobrelay.net.tokens import TOKEN_PATTERN, Signer, derived_keys, receiver_keys
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import NAME_PATTERN
from jobrelay.schemas.observation import Adoption
from jobrelay.schemas.paths import is_path, select
from jobrelay.schemas.requests import METADATA_BYTES_MAX
from jobrelay.schemas.text import JsonText
from jobrelay.settings import Settings

log = logging.getLogger(__name__)

PATH = "/webhooks/"
MODEL_CHARS_MAX = 240

_TOKEN = re.compile(rf"to\.({NAME_PATTERN})\.([\w-]*)\.[0-9a-f]{{32}}", re.ASCII)
# A field such as `webhook` that echoes any URL but a job's own. It matches in a body that was cut short too.
_ECHO = re.compile(rf'"webhook\w*"\s*:\s*"(?![^"?]*{TOKEN_PATTERN}")(?P<secret>http(?:[^"\\]|\\.)*+)'.encode())


def query_of(url: str) -> str:
    return url.partition("#")[0].partition("?")[2]


class Addresses:
    def __init__(self, settings: Settings, adapter: Adapter) -> None:
        self._adapter = adapter
        self._account = adapter.account
        self._takes_model = adapter.traits.reads_under_model
        self._signer = Signer(derived_keys(receiver_keys(settings), f"addresses of {adapter.name}"))
        self._path = PATH + adapter.name
        self._bare_url = (settings.public_url or settings.api_url) + self._path
        # What follows the bare URL anywhere else in a payload, as in an input or the logs. JSON may escape a slash.
        tail = r'(?:\?|\\?/(?=\?|to\.))(?:[^"\\\s]|\\[/u])*+'
        self._mention = re.compile(rf"/webhooks\\?/{adapter.name}(?P<secret>{tail})".encode())

    def url(self, tenant: str, user: str | None, model: str | None) -> str:
        token = self._signer.token(f"to.{tenant}.{urlsafe_b64encode((user or '').encode()).decode().rstrip('=')}")
        return f"{self._bare_url}/{token}" + (f"?{urlencode({'model': model}, safe='/')}" if model else "")

    def token_in(self, url: str) -> str:
        return url.partition("#")[0].partition("?")[0].partition(f"{self._path}/")[2].rstrip("/")

    def owner(self, token: str) -> tuple[str, str | None] | None:
        """The tenant and user that a token names. None unless we made it, and the tenant may still use the account."""
        parts = _TOKEN.fullmatch(token)
        if parts and self._signer.claim_of(token) and self._account.serves(parts[1]):
            return parts[1], urlsafe_b64decode(f"{parts[2]}==").decode() or None
        return None

    def leads_here(self, url: str) -> bool:
        """Whether it is the bare URL or one that we made. Another installation's has the same path on another host."""
        is_bare = url.partition("#")[0].partition("?")[0].rstrip("/").lower() == self._bare_url.lower()
        return is_bare or self.owner(self.token_in(url)) is not None

    def adoption(self, url: str, record: Record | None) -> Adoption | None:
        """All that is kept of a job's webhook URL. None if it says nothing."""
        tenant, user = self.owner(self.token_in(url)) or (None, None)
        parameters = dict(parse_qsl(query_of(url), keep_blank_values=True))
        adoption = Adoption(tenant, user, self._model(parameters, record), self._metadata(parameters))
        return None if adoption == Adoption() else adoption

    def _metadata(self, parameters: dict[str, str]) -> JsonText | None:
        kept: dict[str, str] = {}
        for name in self._account.adopt_metadata:
            if name not in parameters:
                continue
            if len(msgspec.json.encode(kept | {name: parameters[name]})) <= METADATA_BYTES_MAX:
                kept[name] = parameters[name]
            else:
                log.warning("The parameter %s of a webhook URL is too long for metadata, and is left out.", name)
        return msgspec.json.encode(kept).decode() if kept else None

    def _model(self, parameters: dict[str, str], record: Record | None) -> str | None:
        if record and record.observation.model:
            return None
        named, path = parameters.get("model") if self._takes_model else None, self._account.adopt_model
        if not named and record and path and is_path(path):
            named = select(path, payloads.value_of(msgspec.Raw(record.payload)))
        if not (model := payloads.label(named, MODEL_CHARS_MAX)):
            return None
        try:
            self._adapter.check_model(model)
        except Refusal as refusal:
            log.warning("A webhook of %s names a model that cannot be. %s", self._adapter.name, refusal)
            return None
        return model

    def scrub(self, payload: bytes, output: JsonText | None) -> bytes:
        """Remove these URLs from a payload. One that is a part of the job's output stays, since that was paid for."""

        def without_secret(found: re.Match[bytes]) -> bytes:
            if output and found["secret"].decode(errors="replace") in output:
                return found[0]
            return found[0].removesuffix(found["secret"]) + (b"scrubbed" if found.re is _ECHO else b"")

        return self._mention.sub(without_secret, _ECHO.sub(without_secret, payload))
