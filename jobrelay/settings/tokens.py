"""The settings of an account that is called with short-lived tokens in place of a fixed key."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue, SecretStr

from jobrelay.schemas.errors import SettingsError
from jobrelay.settings.fields import Count, HttpUrl, Section

GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class JwtSettings(Section):
    issuer: str
    key: SecretStr
    algorithm: Literal["HS256", "HS512", "RS256", "PS256", "ES256", "EdDSA"] = "HS256"
    key_id: str | None = None
    lifetime_seconds: Count = 1800
    claims: dict[str, JsonValue] = Field(default_factory=dict)


class OAuthSettings(Section):
    token_url: HttpUrl
    client_id: str | None = None
    client_secret: SecretStr | None = None
    client_auth: Literal["basic", "body"] = "basic"
    refresh_token: SecretStr | None = None
    scope: str | None = None


def google_key_settings(place: str, path: Path) -> dict[str, Any]:
    """Return the `jwt` and `oauth` tables that one of Google's credential files stands for."""
    try:
        key = json.loads(path.read_bytes())
        if key["type"] == "authorized_user":
            client = {name: key[name] for name in ("client_id", "client_secret", "refresh_token")}
            return {"oauth": client | {"client_auth": "body"}}
        signer = {"issuer": key["client_email"], "key": key["private_key"], "key_id": key.get("private_key_id")}
        return {
            "jwt": signer | {"algorithm": "RS256", "claims": {"scope": GOOGLE_SCOPE}},
            "oauth": {"token_url": key["token_uri"]},
        }
    except OSError as error:
        raise SettingsError(f"{place}: cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise SettingsError(f"{place}: {path} is not the JSON key of a service account or of a user.") from None
