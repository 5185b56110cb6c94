"""Manages console sessions. A session stands for an API key, and ends when that key is revoked or expires."""

import hmac
import re
import secrets
import time

from msgspec.structs import astuple

from jobrelay.ledger import logins
from jobrelay.ledger.database import Database
from jobrelay.net.tokens import Signer, derived_keys
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import ULID_PATTERN
from jobrelay.schemas.views import ApiKey
from jobrelay.service.access import ConsoleCaller
from jobrelay.settings import Settings

SESSION_SECONDS = 12 * 3600
LINK_SECONDS = 15 * 60
# A login link has the same shape as our other tokens, so the log's redaction removes it too.
_LINK = re.compile(rf"(key_{ULID_PATTERN})\.([0-9]{{1,12}})\.[0-9a-f]{{32}}")


class Logins:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._database = database
        self._signer = Signer(derived_keys(settings.secret_keys, "console links"))

    async def start(self, key_id: str, link: str | None = None) -> str:
        """Start a session, and return its token."""
        token = secrets.token_urlsafe(32)
        if not await logins.start(self._database, token, key_id, link, SESSION_SECONDS):
            raise Refusal(401, "login_spent", "This link has been used, or its key is revoked or expired.")
        return token

    async def start_by_link(self, link: str) -> str:
        parts = _LINK.fullmatch(link)
        if not parts or not self._signer.claim_of(link):
            raise Refusal(401, "link_invalid", "This login link is not valid.")
        if time.time() >= int(parts[2]):
            raise Refusal(401, "link_expired", "This login link has expired.")
        return await self.start(parts[1], link)

    def link(self, key_id: str, expires_at: int | None = None) -> str:
        """Make a token that can start one session as this key."""
        return self._signer.token(f"{key_id}.{expires_at or int(time.time()) + LINK_SECONDS}")

    async def caller(self, token: str) -> ApiKey | None:
        key = await logins.key_of(self._database, token) if token else None
        return ConsoleCaller(*astuple(key)) if key else None

    async def end(self, token: str) -> None:
        await logins.end(self._database, token)

    def form_token(self, cookie: str) -> str:
        """Return the CSRF token for a cookie. Another site can make a browser send the cookie, but not this token.

        The cookie is its only secret, so that an open form outlasts a change of `secret_key`.
        """
        return hmac.digest(cookie.encode(), b"console forms", "sha256").hex()
