"""An OAuth server on loopback, with TLS. It grants signed tokens for one client's credentials."""

import json
import ssl
import threading
import time
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote_plus

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from jobrelay.local.ports import LOOPBACK

SECRET = "a secret: with + and % in it"


class TokenServer(ThreadingHTTPServer):
    def __init__(self, authority):
        super().__init__((LOOPBACK, 0), _Handler)
        self._authority, self._key = authority, rsa.generate_private_key(65537, 2048)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*authority.issue("token-server"))
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.lifetime_seconds, self.granted = 3600, 0
        self.reply = None  # A status and a body, in place of every grant.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def login(self):
        """Fields of `KafkaSecurity`."""
        return {
            "sasl_mechanism": "OAUTHBEARER",
            "ca_file": self._authority.file,
            "oauth_token_url": f"https://{LOOPBACK}:{self.server_port}/token",
            "oauth_client_id": "jobrelay",
            "oauth_client_secret": SECRET,
            "oauth_scope": "kafka",
        }

    def public_keys(self):
        key = jwt.algorithms.RSAAlgorithm.to_jwk(self._key.public_key(), as_dict=True)
        return json.dumps({"keys": [key | {"kid": "1"}]})

    def sign(self, audience):
        self.granted += 1
        times = {"iat": int(time.time()), "exp": int(time.time()) + self.lifetime_seconds}
        claims = {"iss": "tests", "sub": "jobrelay", "aud": audience, "jti": str(self.granted), **times}
        return jwt.encode(claims, self._key, "RS256", {"kid": "1"})

    def answer(self, authorization, form):
        if self.reply:
            return self.reply
        if authorization != f"Basic {b64encode(f'jobrelay:{quote_plus(SECRET)}'.encode()).decode()}":
            return 401, {"error": "invalid_client", "error_description": f"Wrong: {authorization}"}
        if form["grant_type"] != ["client_credentials"]:
            return 400, {"error": "unsupported_grant_type"}
        return 200, {"access_token": self.sign(form["scope"][0]), "expires_in": self.lifetime_seconds}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        status, answer = self.server.answer(self.headers["Authorization"], form)
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
