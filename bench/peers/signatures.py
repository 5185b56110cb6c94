"""Checks a Standard Webhooks signature."""

import base64
import hmac
import time
from collections.abc import Mapping

from bench.peers.settings import SETTINGS

AGE_SECONDS_MAX = 300
_KEY = base64.b64decode(SETTINGS["webhook_secret"].removeprefix("whsec_"))


def is_signed(headers: Mapping[str, str], body: bytes) -> bool:
    timestamp = headers.get("webhook-timestamp", "")
    if not timestamp.isdigit() or abs(time.time() - int(timestamp)) > AGE_SECONDS_MAX:
        return False
    signed = f"{headers.get('webhook-id')}.{timestamp}.".encode() + body
    expected = "v1," + base64.b64encode(hmac.digest(_KEY, signed, "sha256")).decode()
    return any(hmac.compare_digest(expected, offered) for offered in headers.get("webhook-signature", "").split())
