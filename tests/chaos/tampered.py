"""`jobrelay`, with a kill at an exact point or a safeguard taken out. The product has no switch for either.

python tampered.py "kill before commit lock_jobs; remove marker" serve ...
"""

import asyncio
import itertools
import os
import signal
import sys
import threading
from contextlib import asynccontextmanager

from jobrelay.adapters import outputs
from jobrelay.cli.main import main
from jobrelay.finalizer import output_copy
from jobrelay.kafka import transactions
from jobrelay.kafka.producer import AsyncProducer
from jobrelay.ledger import claims
from jobrelay.ledger.database import Database, Transaction
from jobrelay.ledger.statements import SQL
from jobrelay.lifecycle import facts
from jobrelay.net.http import GuardedClient
from jobrelay.storage.directory import _FileUpload
from jobrelay.streams import publisher
from jobrelay.streams.processor import Processor
from jobrelay.workers.submitter import Submitter

WRITES = {"move_publisher_position", *(name for name in SQL if name.startswith("write_"))}


def die_if(condition):
    if condition:
        os.kill(os.getpid(), signal.SIGKILL)


def kill_at_commit(moment, statement):
    """In the first transaction that runs this statement and changes something."""
    begin = Database.transaction

    def recording(execute):
        def recorded(self, name, /, **values):
            self.ran.add(name)
            return execute(self, name, **values)

        return recorded

    @asynccontextmanager
    async def transaction(self, *arguments):
        async with begin(self, *arguments) as begun:
            begun.ran = set()
            yield begun
            is_chosen = statement in begun.ran and bool(WRITES & begun.ran)
            die_if(is_chosen and moment == "before")
        die_if(is_chosen)

    Transaction.run, Transaction.rows = recording(Transaction.run), recording(Transaction.rows)
    Database.transaction = transaction


def kill_at_send(moment):
    call = GuardedClient.call

    async def calling(self, method, *arguments, **options):
        die_if(method == "POST" and moment == "before")
        reply = await call(self, method, *arguments, **options)
        die_if(method == "POST")
        return reply

    GuardedClient.call = calling


def kill_at_upload(moment):
    """During: the bytes are written, and the object does not have its name yet."""
    finish, place = _FileUpload.finish, _FileUpload._place
    _FileUpload.finish = lambda self, block: (die_if(moment == "before"), finish(self, block), die_if(True))
    _FileUpload._place = lambda self: (die_if(moment == "during"), place(self))


def kill_at_publish(moment):
    """During: the brokers have the events, and the transaction is open."""

    class Producer(transactions.Producer):
        has_completion = False

        def produce(self, topic, *arguments, **options):
            self.has_completion |= topic.endswith(".completions")
            die_if(self.has_completion and moment == "before")
            super().produce(topic, *arguments, **options)

        def commit_transaction(self, seconds):
            self.flush()
            die_if(self.has_completion and moment == "during")
            super().commit_transaction(seconds)
            die_if(self.has_completion)

    transactions.Producer = Producer


def pause_before_upload():
    """Once, at its second file, when the ledger has its first."""
    output_copy.FILES_AT_ONCE = 1
    finish, record = _FileUpload.finish, output_copy.OutputCopy.record
    uploads, recorded = itertools.count(), threading.Event()

    async def recording(self):
        had_files = bool(self._unrecorded)
        await record(self)
        if had_files and not self._unrecorded:
            recorded.set()

    def pausing(self, block):
        if next(uploads) == 1:
            recorded.wait()
            os.kill(os.getpid(), signal.SIGSTOP)
        finish(self, block)

    _FileUpload.finish, output_copy.OutputCopy.record = pausing, recording


def remove_marker():
    """A plain outbox: what the ledger has not retired is sent."""

    async def trust_the_ledger(*arguments):
        verdict, _, position = await check_ledger(*arguments)
        return verdict, position.retired, position

    check_ledger, publisher.check_ledger = publisher.check_ledger, trust_the_ledger


def remove_fencing():
    """Every lease looks the same, so a stale holder passes for the current one."""
    claims.new_id = lambda prefix: f"{prefix}_of_anyone"


def remove_commit_before_ack():
    process, writes = Processor.process, set()

    async def process_later(self, records):
        writes.add(asyncio.create_task(process(self, records)))

    Processor.process = process_later


def remove_ack_before_answer():
    async def send(self, *record):
        sends.add(wait_for_ack(self, *record))

    wait_for_ack, sends = AsyncProducer.send, set()
    AsyncProducer.send = send


def remove_lookup():
    """An unanswered create is taken to be unsent."""
    create = Submitter.create

    async def resend_blind(self, claim):
        report = await create(self, claim)
        is_uncertain = isinstance(report, facts.CreateUncertain)
        return facts.CreateNotSent(report.job_id, report.lease_id, report.reason) if is_uncertain else report

    Submitter.create = resend_blind


def remove_patience():
    """The first 404 from a file host is taken for the last word."""
    os.environ["JOBRELAY_TIMING__MISSING_GRACE_SECONDS"] = "0.001"


def remove_reading_of_places():
    """Every link is taken for a file, wherever it stands."""
    outputs._Finder._kind_of = lambda *arguments: "maybe"


if __name__ == "__main__":
    for order in filter(str.strip, sys.argv.pop(1).split(";")):
        match order.split():
            case ["kill", moment, point, *details]:
                globals()[f"kill_at_{point}"](moment, *details)
            case ["pause", "before", "upload"]:
                pause_before_upload()
            case ["remove", safeguard]:
                globals()[f"remove_{safeguard}"]()
    main()
