"""Bearer tokens for Kafka's OAUTHBEARER login: from an OAuth server, from a file, or signed for Amazon MSK.

A process makes many short-lived clients, so they share one token, which is renewed halfway through its life.
"""

import logging
import os
import re
import ssl
import threading
import time
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus

import httpx

from jobrelay.schemas.errors import JobrelayError, SettingsError, Unavailable
from jobrelay.schemas.kafka_security import KafkaSecurity, refusal_in

FETCH_SECONDS = 5
RETRY_SECONDS = 2
# This is shorter than what is left of a Kubernetes token or of AWS credentials when they are replaced.
UNSTATED_LIFETIME_SECONDS = 60
_NO_TOKEN = "Kafka is unavailable"

log = logging.getLogger("jobrelay.kafka")


class Tokens:
    def __init__(self, security: KafkaSecurity) -> None:
        self.has_worked = False  # Once Kafka has taken a token, the settings are right, and a refusal is an outage.
        self._security = security
        self._token, self._expires_at, self._renew_at = "", 0.0, 0.0
        self._failure: JobrelayError | None = None
        self._renewing = threading.Lock()

    def current(self) -> tuple[str, float]:
        """Return a token and when it expires. Blocks, and raises `SettingsError` or `Unavailable` if there is none."""
        with self._renewing:
            if time.time() >= self._renew_at:
                self._renew()
            if self._failure and time.time() >= self._expires_at:
                raise self._failure.with_traceback(None)
            return self._token, self._expires_at

    def _renew(self) -> None:
        asked_at = time.time()
        try:
            token, lifetime = _new_token(self._security)
            if not re.fullmatch(r"[A-Za-z0-9._~+/-]+=*", token):
                raise SettingsError("The token for Kafka is empty, or has characters that a bearer token cannot have.")
        except JobrelayError as error:
            is_outage = self.has_worked and not isinstance(error, Unavailable)
            self._failure = Unavailable(_NO_TOKEN, error) if is_outage else error
            self._renew_at = time.time() + RETRY_SECONDS
            if time.time() < self._expires_at:
                log.warning("The old token is used until it expires. %s", error)
        else:
            self._token, self._failure = token, None
            # The last tenth of its life is left for a login that is under way.
            self._expires_at, self._renew_at = asked_at + lifetime * 0.9, asked_at + lifetime / 2


_shared = cache(Tokens)


def tokens_for(security: KafkaSecurity) -> Tokens:
    """The copy holds only the login's fields, so that settings which differ in other ways share a token."""
    login = {name: getattr(security, name) for name in KafkaSecurity.model_fields}
    return _shared(KafkaSecurity.model_construct(**login))


def note_login(security: KafkaSecurity) -> None:
    tokens_for(security).has_worked = security.uses_tokens


def lasting_refusal(security: KafkaSecurity, complaint: str) -> str | None:
    """Like `refusal_in`, but a login by token that has worked is taken to work again."""
    return None if tokens_for(security).has_worked else refusal_in(complaint)


def token_options(security: KafkaSecurity) -> dict[str, Any]:
    """Return librdkafka's options for a login by token, if there is one. A client takes a second to make with them."""
    if not security.uses_tokens:
        return {}
    tokens = tokens_for(security)
    tokens.current()  # Given no token, a new client would wait ten seconds and then name no cause.
    return {"oauth_cb": lambda _: (*tokens.current(), "", security.extensions)}


def _new_token(security: KafkaSecurity) -> tuple[str, float]:
    if security.aws_region:
        return _sign_for_msk(security.aws_region), UNSTATED_LIFETIME_SECONDS
    if security.oauth_token_file:
        return _read(security.oauth_token_file), UNSTATED_LIFETIME_SECONDS
    return _fetch(security)


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError as error:
        raise SettingsError(f"kafka.oauth_token_file: cannot read {file}: {error.strerror}.") from None


def _fetch(security: KafkaSecurity) -> tuple[str, float]:
    """Use the client credentials grant of OAuth 2."""
    assert security.oauth_token_url and security.oauth_client_id and security.oauth_client_secret
    client = quote_plus(security.oauth_client_id), quote_plus(security.oauth_client_secret.get_secret_value())
    form = {"grant_type": "client_credentials"} | ({"scope": security.oauth_scope} if security.oauth_scope else {})
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        trust.load_default_certs()
        if security.ca_file:
            trust.load_verify_locations(security.ca_file)
        reply = httpx.post(security.oauth_token_url, data=form, auth=client, verify=trust, timeout=FETCH_SECONDS)
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        raise Unavailable(_NO_TOKEN, f"kafka.oauth_token_url cannot be reached: {error!r}") from None
    answered = f"kafka.oauth_token_url answered {reply.status_code}"
    if reply.status_code in (400, 401, 403):
        # Only the standard error code is repeated, because the rest of the body may quote the secret.
        code = re.search(r"invalid_(client|scope|request|grant)|unauthorized_client|unsupported_grant_type", reply.text)
        raise SettingsError(
            f"{answered}{f' ({code[0]})' if code else ''}. "
            "Check kafka.oauth_client_id, kafka.oauth_client_secret and kafka.oauth_scope."
        )
    try:
        granted = reply.raise_for_status().json()
        return granted["access_token"].strip(), float(granted.get("expires_in") or UNSTATED_LIFETIME_SECONDS)
    except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError):
        raise Unavailable(_NO_TOKEN, f"{answered} with no token") from None


def _sign_for_msk(region: str) -> str:
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
    except ImportError:
        raise SettingsError(
            "AWS_MSK_IAM needs AWS's signer. Install jobrelay, or its client, with the `msk` extra."
        ) from None
    # MSK refuses to renew a session under another name, and AWS's library makes one up for each web identity login.
    os.environ.setdefault("AWS_ROLE_SESSION_NAME", "jobrelay")
    try:
        return str(MSKAuthTokenProvider.generate_auth_token(region)[0])
    except Exception as error:  # Each source of credentials raises its own errors, and some of them quote secrets.
        advice = "Provide AWS variables, an AWS credentials file or an IAM role"
        raise Unavailable(_NO_TOKEN, f"Found no AWS credentials ({type(error).__name__}). {advice}.") from None
