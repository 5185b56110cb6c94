"""Charges each job's cost to its user exactly once, however often this process is killed or an event comes again.

JOBRELAY_KAFKA__BOOTSTRAP_SERVERS=... DATABASE_URL=... python examples/billing.py kafka PROCESS_NAME [TOPIC]
CALLBACK_SECRET=whsec_... DATABASE_URL=... python examples/billing.py callbacks PORT
"""

import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import psycopg

from jobrelay.client import Completion, InvalidCallback, Subscriber, verify_callback
from jobrelay.client.inbox import CREATE_TABLE, Inbox

BODY_BYTES_MAX = 1024 * 1024

inbox = Inbox("billing")


def charge(database, event):
    job = event.data
    if not isinstance(event, Completion) or job.user is None or job.cost is None:
        return
    with database.transaction():
        if is_new := inbox.claim(database, event):
            database.execute(
                "INSERT INTO charges (job_id, tenant, customer, amount, currency) VALUES (%s, %s, %s, %s, %s)",
                (job.job_id, job.tenant, job.user, job.cost.amount, job.cost.currency),
            )
    print("charged" if is_new else "repeated", job.job_id, flush=True)


def from_kafka(database, process_name, topic="jobrelay.completions"):
    # Under its old name, a restarted process gets its partitions back at once.
    options = {"group.instance.id": process_name}
    with Subscriber(os.environ["JOBRELAY_KAFKA__BOOTSTRAP_SERVERS"], f"{topic}.billing", topic, options) as events:
        for event in events:
            charge(database, event)


def from_callbacks(database, port):
    secret = os.environ["CALLBACK_SECRET"]

    class Receiver(BaseHTTPRequestHandler):
        timeout = 10

        def do_POST(self):
            body = self.rfile.read(max(0, min(int(self.headers.get("Content-Length", 0)), BODY_BYTES_MAX)))
            try:
                event = verify_callback(secret, self.headers, body)
            except InvalidCallback as error:
                self.send_error(401, explain=str(error))
                return
            try:
                charge(database, event)
            except psycopg.OperationalError as error:
                sys.exit(f"The database is lost: {error}")
            # Only after the commit. Without an answer, the callback comes again.
            self.send_response(204)
            self.end_headers()

    HTTPServer.request_queue_size = 128
    HTTPServer(("127.0.0.1", int(port)), Receiver).serve_forever()


if __name__ == "__main__":
    with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as connection:
        connection.execute(CREATE_TABLE)
        connection.execute(
            "CREATE TABLE IF NOT EXISTS charges"
            " (job_id text, tenant text, customer text, amount numeric, currency text)"
        )
        {"kafka": from_kafka, "callbacks": from_callbacks}[sys.argv[1]](connection, *sys.argv[2:])
