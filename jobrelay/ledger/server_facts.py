"""What PostgreSQL says of itself and of our connection to it."""

from datetime import datetime

from msgspec import Struct

from jobrelay.ledger.database import Database, translated_errors
from jobrelay.ledger.statements import SQL
from jobrelay.settings import is_loopback

POSTGRES_OLDEST = 15


class ServerFacts(Struct, frozen=True):
    now: datetime
    version: int
    replicas: int
    waits_for_replica: bool  # A commit is answered only once a replica has it.
    is_durable: bool
    closed_tables: list[str]  # The ledger's tables that this user may not read and write.
    behind_pooler: bool
    uses_tls: bool
    verifies_server: bool
    is_local: bool


async def read_server_facts(database: Database) -> ServerFacts:
    with translated_errors():
        async with await database.connect() as connection:
            await connection.set_up()
            cursor = await connection.execute(SQL["server_facts"])
            ((now, version, replicas, waits_for_replica, is_durable, closed_tables),) = await cursor.fetchall()
            host = connection.info.host
            return ServerFacts(
                now,
                version,
                replicas,
                waits_for_replica,
                is_durable,
                closed_tables,
                behind_pooler=connection.behind_pooler,
                uses_tls=connection.pgconn.ssl_in_use,
                verifies_server=connection.info.get_parameters().get("sslmode") == "verify-full",
                is_local=host.startswith("/") or is_loopback(host),
            )
