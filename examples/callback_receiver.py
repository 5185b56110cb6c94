"""Receives callbacks, and checks them with the official library (`pip install standardwebhooks`).

CALLBACK_SECRET=whsec_... python examples/callback_receiver.py PORT

`GET /v1/callback-secret` gives the secret.
"""

import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from standardwebhooks import Webhook, WebhookVerificationError

BODY_BYTES_MAX = 1024 * 1024

webhook = Webhook(os.environ["CALLBACK_SECRET"])
# A callback can come more than once. Keep these ids in your database, in the transaction that does the work.
handled = set()


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            body = self.rfile.read(min(int(self.headers.get("Content-Length", 0)), BODY_BYTES_MAX))
            event = webhook.verify(body, dict(self.headers))
        except (WebhookVerificationError, ValueError):
            self.send_error(401)
            return
        if event["id"] not in handled:
            print(event["id"], event["data"]["state"], flush=True)
            handled.add(event["id"])
        self.send_response(204)
        self.end_headers()


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Receiver).serve_forever()
