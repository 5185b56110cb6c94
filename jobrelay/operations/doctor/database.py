"""PostgreSQL: the connection, the tables, and settings that a guarantee rests on."""

from datetime import UTC, datetime

from jobrelay.ledger import outbox
from jobrelay.ledger.database import Database
from jobrelay.ledger.migrate import check_migrated
from jobrelay.ledger.server_facts import POSTGRES_OLDEST, ServerFacts, read_server_facts
from jobrelay.operations.doctor.findings import Finding, Findings, clock_finding
from jobrelay.schemas.errors import JobrelayError
from jobrelay.settings import Settings


async def check_database(settings: Settings) -> Findings:
    try:
        database = Database(settings)
        facts = await read_server_facts(database)
    except JobrelayError as error:
        fix = "Check the host, port, name, password and sslmode in database.url, and that the primary runs."
        yield Finding("database", "failed", str(error), fix)
        return
    now = datetime.now(UTC)
    way = ("through a pooler" if facts.behind_pooler else "directly") + (", with TLS" if facts.uses_tls else "")
    yield Finding("database", "ok", f"PostgreSQL {facts.version}, reached {way}.")
    for finding in _faults(facts):
        yield finding
    yield _replication(facts)
    yield clock_finding("PostgreSQL", facts.now - now)
    if not facts.closed_tables:
        yield await _ledger(database)


def _replication(facts: ServerFacts) -> Finding:
    window = "a failover can lose the jobs of its last moment, whose keys would then pay again"
    if facts.waits_for_replica:
        return Finding("replication", "ok", "Each commit waits for a replica, so a failover to it loses no job.")
    if facts.replicas:
        fix = "Name the replicas that may be promoted in synchronous_standby_names."
        return Finding("replication", "warning", f"It is asynchronous, so {window}.", fix)
    return Finding("replication", "skipped", f"PostgreSQL shows no replica. Unless its storage is mirrored, {window}.")


def _faults(facts: ServerFacts) -> list[Finding]:
    faults = []
    if facts.version < POSTGRES_OLDEST:
        faults.append(Finding("database", "failed", "It is too old.", f"Upgrade to {POSTGRES_OLDEST} or later."))
    if not facts.is_durable:
        problem = "A crash can undo a commit, and so a job can be paid for twice."
        faults.append(Finding("database", "failed", problem, "Set fsync and synchronous_commit to on."))
    if facts.closed_tables:
        problem = f"This user may not use the tables {', '.join(facts.closed_tables)}."
        faults.append(Finding("database", "failed", problem, "Grant SELECT, INSERT, UPDATE and DELETE on them."))
    if not facts.is_local and not facts.verifies_server:
        problem = "The server's identity is not verified."
        faults.append(Finding("database", "warning", problem, "Add sslmode=verify-full to database.url."))
    return faults


async def _ledger(database: Database) -> Finding:
    try:
        await check_migrated(database)
    except JobrelayError as error:
        return Finding("ledger", "failed", str(error), "Use one release everywhere, and run its `jobrelay migrate`.")
    await database.open()
    try:
        if reason := await outbox.halted(database):
            return Finding("ledger", "failed", f"Halted: {reason}", "Run `jobrelay recover`.")
    finally:
        await database.close()
    return Finding("ledger", "ok", "The tables fit this release.")
