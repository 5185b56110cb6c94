"""Short-lived tokens: a JWT that we sign, or an OAuth access token. Each process keeps one until it nearly expires.

The libraries only write and read the messages. The call goes through our own client, which checks its host.
"""

import asyncio
import time
from base64 import b64encode
from typing import Any
from urllib.parse import quote_plus

import jwt
from oauthlib.oauth2 import OAuth2Error
from oauthlib.oauth2.rfc6749.parameters import parse_token_response, prepare_token_request

from jobrelay.adapters import payloads
from jobrelay.adapters.base import Adapter
from jobrelay.adapters.types import NotNow
from jobrelay.net.hosts import HostRules
from jobrelay.net.http import CallFailed, NotSent, retry_after_seconds
from jobrelay.schemas.errors import SettingsError
from jobrelay.settings.tokens import JwtSettings, OAuthSettings

JWT_GRANT = "urn:ietf:params:oauth:grant-type:jwt-bearer"
# A JWT is dated this far back, for a provider whose clock is behind ours.
BACKDATE_SECONDS = 30
RENEW_AHEAD_SECONDS = 300
UNSTATED_LIFETIME_SECONDS = 900
REPLY_BYTES_MAX = 64 * 1024


class Tokens:
    def __init__(self, adapter: Adapter, signer: JwtSettings | None, oauth: OAuthSettings | None) -> None:
        self._title = f"The token server of {adapter.name}"
        self._signer = signer
        self._oauth = oauth
        self._refresh_token = oauth.refresh_token.get_secret_value() if oauth and oauth.refresh_token else None
        self._client_secret = oauth.client_secret.get_secret_value() if oauth and oauth.client_secret else None
        self._server = adapter.client(HostRules.only_host_of(oauth.token_url if oauth else adapter.base_url))
        self._token, self._renew_at = "", 0.0
        self._renewing = asyncio.Lock()
        try:
            if signer:
                _signed(signer, {})
        except (jwt.PyJWTError, ValueError, TypeError):
            raise SettingsError(f"providers.{adapter.name}.jwt.key is not a key for jwt.algorithm.") from None

    async def current(self) -> str:
        """Raises `NotSent` or `NotNow`, since the call that needs the token has not left."""
        # A create must leave within one timeout of its claim, and its submitter may have used the other half.
        seconds = self._server.timeout_seconds / 2
        try:
            async with asyncio.timeout(seconds), self._renewing:
                if (now := time.time()) >= self._renew_at:
                    self._token, lifetime = await self._new()
                    self._renew_at = now + lifetime - min(RENEW_AHEAD_SECONDS, lifetime / 2)
                return self._token
        except TimeoutError:
            raise NotSent(f"{self._title} gave no token in {seconds:g} seconds.") from None

    def forget(self) -> None:
        self._renew_at = 0

    async def _new(self) -> tuple[str, float]:
        if self._oauth:
            return await self._fetch(self._oauth)
        assert self._signer
        return _signed(self._signer, {"nbf": int(time.time()) - BACKDATE_SECONDS}), self._signer.lifetime_seconds

    async def _fetch(self, oauth: OAuthSettings) -> tuple[str, float]:
        try:
            reply = await self._server.call("POST", oauth.token_url, *self._request(oauth), bytes_max=REPLY_BYTES_MAX)
        except CallFailed as error:
            raise NotSent(f"{self._title} cannot be reached: {error}") from None
        reason = f"{self._title} answered {reply.status}"
        try:
            granted = parse_token_response(reply.body.decode())
            token, lifetime = granted["access_token"], float(granted.get("expires_in", UNSTATED_LIFETIME_SECONDS))
        except OAuth2Error:
            said = payloads.parse_error(reply.body)[0]
            for secret in filter(None, (self._refresh_token, self._client_secret)):
                said = said.replace(secret, "***")
            reason += f": {said}"
        except (ValueError, TypeError, AttributeError):
            reason += " with no token that can be read"
        else:
            if isinstance(token, str) and token and token.isascii() and token.isprintable():
                self._refresh_token = self._refresh_token and granted.get("refresh_token", self._refresh_token)
                return token, lifetime
        raise NotSent(reason) if reply.status >= 500 else NotNow(reason, retry_after_seconds(reply.headers))

    def _request(self, oauth: OAuthSettings) -> tuple[dict[str, str], bytes]:
        headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
        grant, fields = "client_credentials", {"scope": oauth.scope, "client_id": oauth.client_id}
        if self._signer:
            grant, fields["assertion"] = JWT_GRANT, _signed(self._signer, {"aud": oauth.token_url})
        elif self._refresh_token:
            grant, fields["refresh_token"] = "refresh_token", self._refresh_token
        if oauth.client_auth == "body":
            fields["client_secret"] = self._client_secret
        elif self._client_secret:
            pair = f"{quote_plus(fields.pop('client_id') or '')}:{quote_plus(self._client_secret)}"
            headers["Authorization"] = f"Basic {b64encode(pair.encode()).decode()}"
        return headers, prepare_token_request(grant, **fields).encode()


def _signed(signer: JwtSettings, claims: dict[str, Any]) -> str:
    issued_at = int(time.time()) - BACKDATE_SECONDS
    times = {"iat": issued_at, "exp": issued_at + BACKDATE_SECONDS + signer.lifetime_seconds}
    headers = {"kid": signer.key_id} if signer.key_id else None
    payload = {"iss": signer.issuer, **times, **claims, **signer.claims}
    return jwt.encode(payload, signer.key.get_secret_value(), signer.algorithm, headers)
