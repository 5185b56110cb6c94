"""Kafka: the login, the topics, what blocks their readers, and the ACLs."""

import asyncio
from contextlib import suppress

from jobrelay.kafka.admin import connect
from jobrelay.kafka.hanging import abort_command, find_hanging
from jobrelay.kafka.identity import describe_topics
from jobrelay.kafka.rights import missing_rights
from jobrelay.kafka.topic_faults import REPLICAS_WANTED, in_words
from jobrelay.kafka.topics import topic_faults
from jobrelay.ledger import fit
from jobrelay.operations.doctor.findings import Finding, Findings
from jobrelay.operations.setup import open_database
from jobrelay.schemas.errors import JobrelayError, Unavailable
from jobrelay.settings import Settings
from jobrelay.streams.fit import why_replaced

CONNECT_SECONDS = 8


async def check_kafka(settings: Settings) -> Findings:
    kafka = settings.kafka
    try:
        admin, cluster = await asyncio.to_thread(connect, kafka, CONNECT_SECONDS)
    except JobrelayError as error:
        fix = "Check kafka.bootstrap_servers, that a broker runs there, and whether its port wants TLS or a login."
        yield Finding("kafka", "failed", str(error), fix if isinstance(error, Unavailable) else "Correct [kafka].")
        return
    yield Finding("kafka", "ok", f"Reached by {kafka.protocol}.")
    if len(cluster.brokers) < REPLICAS_WANTED:
        problem = f"With fewer than {REPLICAS_WANTED} brokers, a power cut can lose acknowledged events."
        yield Finding("kafka", "warning", problem, f"In production, run {REPLICAS_WANTED} brokers.")
    if kafka.logs_in and not kafka.uses_tls:
        yield Finding("kafka", "warning", "The login and the events are not encrypted.", "Set kafka.tls = true.")

    try:
        faults = await asyncio.to_thread(topic_faults, settings)
    except JobrelayError as error:
        fix = "`jobrelay migrate` makes them, or prints what to ask Kafka's administrator for."
        yield Finding("topics", "failed", str(error), fix)
        return
    for is_grave in (True, False):
        for problem, fix in in_words([fault for fault in faults if fault.is_grave == is_grave]):
            yield Finding("topics", "failed" if is_grave else "warning", problem, fix)
    if not faults:
        yield Finding("topics", "ok", "Replicas, retention and compaction are as they should be.")

    topics, replaced, generation = await asyncio.to_thread(describe_topics, settings), None, None
    with suppress(JobrelayError):  # The check of the database reports this.
        async with open_database(settings) as database:
            replaced, generation = await why_replaced(database, settings, topics), await fit.generation(database)
    if replaced:
        yield Finding("topics", "failed", f"Kafka has lost events: {replaced}.", "Run `jobrelay recover`.")

    if missing := await asyncio.to_thread(missing_rights, admin, settings, generation):
        yield Finding("acls", "failed", "This user lacks rights.", f"Grant: {'; '.join(missing)}")
    else:
        yield Finding("acls", "ok", "This user may read, write, consume and use transactions.")

    hanging = await asyncio.to_thread(find_hanging, settings)
    for it in hanging:
        problem = f"One has been open for {it.seconds:.0f} seconds on {it.topic}, and blocks its readers."
        fix = f"If a running publisher does not end it within a minute, run: {abort_command(kafka, it)}"
        yield Finding("transactions", "failed", problem, fix)
    if not hanging:
        yield Finding("transactions", "ok", "None hangs on our topics.")
