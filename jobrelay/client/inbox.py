"""Handles each event exactly once, by recording its id in the PostgreSQL transaction that does the work."""

from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Protocol

# The lock lets several processes run this at once.
CREATE_TABLE = """
DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('jobrelay_inbox'));
    CREATE TABLE IF NOT EXISTS jobrelay_inbox (
        subscriber text NOT NULL,
        event_id   text NOT NULL,
        handled_at timestamptz NOT NULL DEFAULT now(),
        PRIMARY KEY (subscriber, event_id)
    );
END $$
"""
# PostgreSQL refuses this outside a transaction, where the id would commit without the work. It blocks no other
# subscriber, because the insert takes the same lock.
_REQUIRE_TRANSACTION = "LOCK TABLE jobrelay_inbox IN ROW EXCLUSIVE MODE"
_CLAIM = "INSERT INTO jobrelay_inbox (subscriber, event_id) VALUES (%s, %s) ON CONFLICT DO NOTHING"


class Connection(Protocol):
    """A connection of psycopg, or of another driver whose cursors take `%s`."""

    def cursor(self) -> AbstractContextManager[Any]: ...


class AsyncConnection(Protocol):
    def cursor(self) -> AbstractAsyncContextManager[Any]: ...


class Event(Protocol):
    @property
    def id(self) -> str: ...


class Inbox:
    """The events that one subscriber has handled. Subscribers with different names each handle every event."""

    def __init__(self, subscriber: str) -> None:
        self._subscriber = subscriber

    def claim(self, connection: Connection, event: Event) -> bool:
        """Whether to handle the event now. Do that in the same transaction: a rollback gives the claim up.

        While another transaction has claimed the event, this waits to learn whether that one commits.
        """
        with connection.cursor() as cursor:
            cursor.execute(_REQUIRE_TRANSACTION)
            cursor.execute(_CLAIM, (self._subscriber, event.id))
            return bool(cursor.rowcount)

    async def aclaim(self, connection: AsyncConnection, event: Event) -> bool:
        """`claim`, for an asynchronous connection."""
        async with connection.cursor() as cursor:
            await cursor.execute(_REQUIRE_TRANSACTION)
            await cursor.execute(_CLAIM, (self._subscriber, event.id))
            return bool(cursor.rowcount)
