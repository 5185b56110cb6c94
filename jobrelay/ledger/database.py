"""Connections and transactions, with PostgreSQL's errors sorted by whether trying again can help."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import PipelineStatus, TransactionStatus
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from jobrelay.ledger.pipeline import Call, PipelineConnection
from jobrelay.ledger.statements import SQL
from jobrelay.schemas.errors import JobrelayError, SettingsError, Unavailable
from jobrelay.settings import Settings

Item = TypeVar("Item")
Result = TypeVar("Result")
Row = tuple[Any, ...]
Pool = AsyncConnectionPool[PipelineConnection]

WAIT_SECONDS = 5
# Notice a server that vanished without closing its connections.
_CONNECTION_DEFAULTS = {
    "application_name": "jobrelay",
    "connect_timeout": WAIT_SECONDS,
    "target_session_attrs": "read-write",  # Of several hosts in the URL, this picks the primary.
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
        raise Unavailable("PostgreSQL is unavailable", f"no connection in {WAIT_SECONDS} seconds") from None
    except UnicodeEncodeError as error:
        raise BadData(f"The ledger refuses this text: {error.reason}") from None
    except psycopg.Error as error:
        # Only the first line: the details quote the row.
        message = str(error).partition("\n")[0]
        if isinstance(error, psycopg.DataError) or (error.sqlstate or "").startswith(_DETERMINISTIC_CLASSES):
            raise BadData(f"The ledger refuses this: {message}") from None
        if isinstance(error, psycopg.errors.DeadlockDetected):
            raise Deadlock("PostgreSQL is busy", message) from None
        if isinstance(error, psycopg.OperationalError | psycopg.InternalError):
            raise Unavailable("PostgreSQL is unavailable", message) from None
        if isinstance(error, psycopg.errors.UndefinedTable):
            raise Unavailable("The ledger lacks a table", f"{message}. Run `jobrelay migrate`") from None
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            raise Unavailable("PostgreSQL refuses this user", message) from None
        raise


def _connection_options(settings: Settings) -> dict[str, Any]:
    try:
        given = conninfo_to_dict(settings.database.url.get_secret_value())
    except psycopg.ProgrammingError:
        raise SettingsError("database.url must look like postgresql://user:password@host:5432/name.") from None
    # psycopg would prepare a statement that recurs, which fails behind a pooler.
    return _CONNECTION_DEFAULTS | given | {"autocommit": True, "client_encoding": "UTF8", "prepare_threshold": None}


class _Borrower:
    """Takes a connection from the pool on first use, passing over those that a restart has left dead."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._connection: PipelineConnection | None = None

    async def use(self, work: Callable[[PipelineConnection], Awaitable[Result]], *, repeatable: bool = True) -> Result:
        tries_left = self._pool.max_size if repeatable and self._connection is None else 0
        while True:
            connection = self._connection = self._connection or await self._pool.getconn()
            try:
                return await work(connection)
            except psycopg.Error as error:
                if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                    # The primary was demoted, so every pooled connection leads to the wrong server.
                    await connection.close()
                    await self._pool.drain()
                    raise
                if not connection.broken or tries_left == 0:
                    raise
            await self.give_back()
            tries_left -= 1

    async def give_back(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        try:
            if connection.pgconn.pipeline_status != PipelineStatus.OFF:
                await connection.close()
            elif connection.pgconn.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
                with suppress(psycopg.Error):
                    await connection.rollback()
        finally:
            await self._pool.putconn(connection)


class Transaction:
    """Statements wait for the next one whose rows are wanted, or for the commit, and so do their errors."""

    now: datetime  # Known after `start` or `rows`.

    def __init__(self, borrower: _Borrower, idle_ms: str, writer: str | None) -> None:
        self._borrower = borrower
        self._must_be_checked = writer is not None
        self._waiting: list[Call] = [
            ("begin", {}),
            ("set_up_transaction", {"idle_ms": idle_ms, "writer": writer or ""}),
        ]
        self._has_begun = False

    def run(self, statement: str, /, **values: Any) -> None:
        self._waiting.append((statement, values))

    async def rows(self, statement: str, /, **values: Any) -> list[Row]:
        self._waiting.append((statement, values))
        return await self._send(repeatable=statement != "commit")

    async def start(self) -> None:
        if not self._has_begun:
            await self._send(repeatable=True)

    async def _send(self, *, repeatable: bool) -> list[Row]:
        calls, self._waiting = self._waiting, []
        return (await self._borrower.use(partial(self._exchange, calls), repeatable=repeatable))[-1]

    async def _exchange(self, calls: list[Call], connection: PipelineConnection) -> list[list[Row]]:
        answers = await connection.exchange(calls)
        if not self._has_begun:
            self.now, is_read_only, is_checked = answers[1][0][:3]
            if is_read_only:
                raise psycopg.errors.ReadOnlySqlTransaction("the server is read-only")
            if self._must_be_checked and not is_checked:
                raise Unavailable("The ledger is being checked against Kafka, as after a restart or a failover")
            self._has_begun = True
        return answers


class Database:
    def __init__(self, settings: Settings) -> None:
        self._options = _connection_options(settings)
        self._idle_ms = str(int(1000 * max(settings.timing.lease_seconds * 2 / 3, 2)))
        self._pool = Pool(
            connection_class=PipelineConnection,
            kwargs=self._options,
            min_size=1,
            max_size=settings.database.connections_max,
            timeout=WAIT_SECONDS,
            # Give up soon and start again on demand: the pool's own backoff grows to minutes.
            reconnect_timeout=1,
            configure=PipelineConnection.set_up,
            open=False,
        )

    async def open(self) -> None:
        """Does not wait for the server: the receiver must start without it."""
        await self._pool.open()

    async def close(self) -> None:
        await self._pool.close(timeout=1)

    async def connect(self) -> PipelineConnection:
        """A connection outside the pool."""
        with translated_errors():
            return await PipelineConnection.connect(**self._options)

    async def rows(self, statement: str, /, **values: Any) -> list[Row]:
        """One idempotent statement on its own, planned for its values."""
        borrower = _Borrower(self._pool)
        with translated_errors():
            try:
                while True:
                    # It runs at the server's default level, which a pooler would not let us change for a session.
                    with suppress(psycopg.errors.SerializationFailure):
                        cursor = await borrower.use(lambda it: it.execute(SQL[statement], values, prepare=False))
                        return await cursor.fetchall() if cursor.rownumber is not None else []
            finally:
                await borrower.give_back()

    @asynccontextmanager
    async def transaction(self, writer: str | None = None) -> AsyncIterator[Transaction]:
        """If the commit raises `Unavailable`, it may have happened all the same.

        A `writer` changes jobs, and is refused unless the ledger is open to it: see `fit.py`. The usual one is "".
        """
        borrower = _Borrower(self._pool)
        with translated_errors():
            try:
                transaction = Transaction(borrower, self._idle_ms, writer)
                yield transaction
                if writer is not None:
                    await transaction.start()  # The check must be answered before the commit is sent.
                await transaction.rows("commit")
            finally:
                await borrower.give_back()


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
