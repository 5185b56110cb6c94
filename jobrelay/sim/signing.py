"""Signatures in the Standard Webhooks scheme."""

import base64
import hmac
import random
import time

WEBHOOK_SECRET = "whsec_" + base64.b64encode(b"simulated-webhook-secret").decode()
STRANGERS_SECRET = "whsec_" + base64.b64encode(b"someone-elses-secret").decode()


def new_message_id() -> str:
    return f"msg_{random.getrandbits(96):024x}"


class Signer:
    def __init__(self, secret: str) -> None:
        self._key = base64.b64decode(secret.removeprefix("whsec_"))

    def headers(self, message_id: str, body: bytes, timestamp: float | None = None) -> dict[str, str]:
        seconds = int(time.time() if timestamp is None else timestamp)
        signature = hmac.digest(self._key, f"{message_id}.{seconds}.".encode() + body, "sha256")
        return {
            "webhook-id": message_id,
            "webhook-timestamp": str(seconds),
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
