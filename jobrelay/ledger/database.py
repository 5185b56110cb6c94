"""Connections and transactions, with PostgreSQL's errors sorted by whether trying again can help."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import datetime
from typing import Any, TypeVar

import psycopg
from psycopg import AsyncConnection
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from jobrelay.ledger.statements import SQL
from jobrelay.schemas.errors import JobrelayError, SettingsError, Unavailable
from jobrelay.schemas.settings import Settings

Item = TypeVar("Item")
Result = TypeVar("Result")
Row = tuple[Any, ...]

WAIT_SECONDS = 5
# Notice a server that vanished without closing its connections.
_CONNECTION_DEFAULTS = {
    "application_name": "jobrelay",
    "connect_timeout": WAIT_SECONDS,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 20_000,
}
# Bad data, a broken constraint, a limit exceeded.
_DETERMINISTIC_CLASSES = ("22", "23", "54")


class BadData(JobrelayError):
    """PostgreSQL refuses these values, and always will."""


class Deadlock(Unavailable):
    pass


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except PoolTimeout:
        raise Unavailable(f"PostgreSQL is unavailable: no connection in {WAIT_SECONDS} seconds") from None
    except UnicodeEncodeError as error:
        raise BadData(f"The ledger refuses this text: {error.reason}") from None
    except psycopg.Error as error:
        # Only the first line: the details quote the row.
        message = str(error).partition("\n")[0]
        if isinstance(error, psycopg.DataError) or (error.sqlstate or "").startswith(_DETERMINISTIC_CLASSES):
            raise BadData(f"The ledger refuses this: {message}") from None
        if isinstance(error, psycopg.errors.DeadlockDetected):
            raise Deadlock(f"PostgreSQL is busy: {message}") from None
        if isinstance(error, psycopg.OperationalError | psycopg.InternalError):
            raise Unavailable(f"PostgreSQL is unavailable: {message}") from None
        if isinstance(error, psycopg.errors.UndefinedTable):
            raise Unavailable(f"The ledger lacks a table: {message}. Run `jobrelay migrate`") from None
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            raise Unavailable(f"PostgreSQL refuses this user: {message}") from None
        raise


def _connection_options(settings: Settings) -> dict[str, Any]:
    try:
        given = conninfo_to_dict(settings.database.url.get_secret_value())
    except psycopg.ProgrammingError:
        raise SettingsError("database.url must look like postgresql://user:password@host:5432/name.") from None
    return _CONNECTION_DEFAULTS | given | {"autocommit": True, "client_encoding": "UTF8"}


class Transaction:
    def __init__(self, connection: AsyncConnection, now: datetime) -> None:
        self._cursor = connection.cursor(binary=True)
        self.now = now

    async def run(self, statement: str, /, **values: Any) -> None:
        await self._cursor.execute(SQL[statement], values)

    async def rows(self, statement: str, /, **values: Any) -> list[Row]:
        await self._cursor.execute(SQL[statement], values)
        return await self._cursor.fetchall()


class Database:
    def __init__(self, settings: Settings) -> None:
        self._options = _connection_options(settings)
        idle_seconds = max(settings.timing.lease_seconds * 2 / 3, 2)
        self._begin = SQL["begin"].format(idle_ms=int(idle_seconds * 1000))
        self._pool = AsyncConnectionPool(
            kwargs=self._options,
            min_size=1,
            max_size=settings.database.connections_max,
            timeout=WAIT_SECONDS,
            # Give up soon and start again on demand: the pool's own backoff grows to minutes.
            reconnect_timeout=1,
            configure=self._configure,
            open=False,
        )

    @staticmethod
    async def _configure(connection: AsyncConnection) -> None:
        await connection.execute("SET TIME ZONE 'UTC'")

    async def open(self) -> None:
        """Does not wait for the server: the receiver must start without it."""
        await self._pool.open()

    async def close(self) -> None:
        await self._pool.close(timeout=1)

    async def connect(self) -> AsyncConnection:
        """A connection outside the pool."""
        with translated_errors():
            return await AsyncConnection.connect(**self._options)

    async def _start(self, query: str, values: dict[str, Any] | None) -> psycopg.AsyncCursor[Row]:
        """Run a repeatable first statement, passing over the connections that a restart has left dead."""
        tries_left = self._pool.max_size
        while True:
            connection = await self._pool.getconn()
            try:
                return await connection.execute(query, values, prepare=False)
            except BaseException as error:
                dead = connection.broken and isinstance(error, psycopg.Error)
                await self._release(connection)
                if not dead or tries_left == 0:
                    raise
                tries_left -= 1

    async def _release(self, connection: AsyncConnection) -> None:
        try:
            if connection.pgconn.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
                with suppress(psycopg.Error):
                    await connection.rollback()
        finally:
            await self._pool.putconn(connection)

    async def rows(self, statement: str, /, **values: Any) -> list[Row]:
        """One idempotent statement on its own, planned for its values."""
        with translated_errors():
            cursor = await self._start(SQL[statement], values)
            try:
                return await cursor.fetchall() if cursor.rownumber is not None else []
            finally:
                await self._release(cursor.connection)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Transaction]:
        """If the commit raises `Unavailable`, it may have happened all the same."""
        with translated_errors():
            cursor = await self._start(self._begin, None)
            connection = cursor.connection
            try:
                cursor.nextset()
                (started,) = await cursor.fetchall()
                yield Transaction(connection, started[0])
                await connection.commit()
            finally:
                await self._release(connection)


async def isolating_bad_data(
    write: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]], items: list[Item]
) -> list[Result | Exception]:
    """Write a batch. One bad value fails a whole statement, so halve the batch until it stands alone."""
    while True:
        try:
            return list(await write(items))
        except Deadlock:
            continue
        except BadData as error:
            if len(items) == 1:
                return [error]
        half = len(items) // 2
        return await isolating_bad_data(write, items[:half]) + await isolating_bad_data(write, items[half:])
