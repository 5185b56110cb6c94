"""The ways in which a simulated provider knows its caller: a fixed key, a signed JWT, or an OAuth token."""

from functools import cache
from typing import Any
from uuid import uuid4

import jwt
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from jobrelay.sim.server import json_response

ISSUER = "simulated@example.com"
JWT_SECRET = "a-simulated-secret-of-32-letters"
SCOPE = "https://www.googleapis.com/auth/cloud-platform"
TOKEN_PATH = "/token"
# Google's own library names this audience, whichever server it asks.
GOOGLE_AUDIENCE = "https://oauth2.googleapis.com/token"


@cache
def _service_key() -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(65537, 2048)


def service_key_text() -> str:
    encoding, layout = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return _service_key().private_bytes(encoding, layout, serialization.NoEncryption()).decode()


def is_signed(token: str) -> bool:
    try:
        return bool(jwt.decode(token, JWT_SECRET, ["HS256"], {"require": ["exp", "nbf"]}, issuer=ISSUER))
    except jwt.PyJWTError:
        return False


class TokenServer:
    """Trades a service account's assertion for an access token, as Google does."""

    def __init__(self) -> None:
        self.tokens: set[str] = set()

    def account(self, origin: str) -> dict[str, Any]:
        signer = {"issuer": ISSUER, "key": service_key_text(), "algorithm": "RS256", "claims": {"scope": SCOPE}}
        return {"jwt": signer, "oauth": {"token_url": origin + TOKEN_PATH}}

    async def grant(self, request: web.Request) -> web.Response:
        form, audience = await request.post(), [str(request.url), GOOGLE_AUDIENCE]
        try:
            key = _service_key().public_key()
            claims = jwt.decode(str(form.get("assertion")), key, ["RS256"], audience=audience, issuer=ISSUER)
        except jwt.PyJWTError as error:
            return json_response({"error": "invalid_grant", "error_description": str(error)}, 400)
        if form.get("grant_type") != "urn:ietf:params:oauth:grant-type:jwt-bearer" or claims.get("scope") != SCOPE:
            return json_response({"error": "invalid_request"}, 400)
        self.tokens.add(token := uuid4().hex)
        return json_response({"access_token": token, "expires_in": 3599, "token_type": "Bearer"})
