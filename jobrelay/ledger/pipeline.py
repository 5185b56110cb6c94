"""Sends several prepared statements in one packet. This is the only module that uses psycopg's private parts.

psycopg's public pipeline mode sends each statement by itself. A process frozen between two of them would keep its
locks, because the server counts a transaction as idle only after a sync. The public mode also takes three times the
CPU: 220 µs against 75 µs for a transaction of six statements.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from psycopg import AsyncConnection, abc, errors, generators
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult
from psycopg.rows import TupleRow

from jobrelay.ledger.statements import SQL

Call = tuple[str, Mapping[str, Any]]  # A statement's name, and its values.
_Prepared = tuple[str, tuple[int, ...] | None]  # A statement's name, and its values' types.

_PLACEHOLDER = re.compile(r"%\((\w+)\)([sb])")


@cache
def _numbered(statement: str) -> tuple[bytes, list[str], list[PyFormat]]:
    """Return the statement with $1, $2 and so on as placeholders, and each placeholder's name and format."""
    formats = {name: PyFormat(letter) for name, letter in _PLACEHOLDER.findall(SQL[statement])}
    names = list(formats)
    text = _PLACEHOLDER.sub(lambda it: f"${names.index(it[1]) + 1}", SQL[statement]).replace("%%", "%")
    return text.encode(), names, list(formats.values())


class PipelineConnection(AsyncConnection[TupleRow]):
    behind_pooler = False

    async def set_up(self) -> None:
        """Set up the session, and detect a pooler. A pooler reports a made-up process id when a client connects."""
        ((server_pid, _),) = await (await self.execute(SQL["set_up_session"])).fetchall()
        self.behind_pooler = server_pid != self.pgconn.backend_pid

    @cached_property
    def _statement_names(self) -> dict[_Prepared, bytes]:
        return {}

    @cached_property
    def _transformer(self) -> abc.Transformer:
        return Transformer(self)

    async def exchange(self, calls: Sequence[Call]) -> list[list[TupleRow]]:
        """Return each call's rows. The first error is raised, and the calls after it are not run."""
        transformer, known = self._transformer, self._statement_names
        # Encode every value first, so that a bad one fails before anything is sent.
        dumped = []
        for statement, values in calls:
            text, names, formats = _numbered(statement)
            parameters = transformer.dump_sequence([values[name] for name in names], formats)
            dumped.append(((statement, transformer.types), text, parameters, transformer.formats))
        self.pgconn.enter_pipeline_mode()
        # Each expected result has an entry: the statement that it prepares, or None.
        preparing: list[_Prepared | None] = []
        fresh: dict[_Prepared, bytes] = {}
        for key, text, parameters, wire_formats in dumped:
            if self.behind_pooler:  # A pooler may switch to a server connection that lacks our prepared statements.
                self.pgconn.send_query_params(text, parameters, key[1], wire_formats, Format.BINARY)
                preparing.append(None)
                continue
            if key not in known and key not in fresh:
                fresh[key] = f"{key[0]}_{hash(key[1]):x}".encode()
                self.pgconn.send_prepare(fresh[key], text, key[1])
                preparing.append(key)
            name = known.get(key) or fresh[key]
            self.pgconn.send_query_prepared(name, parameters, wire_formats, Format.BINARY)
            preparing.append(None)
        self.pgconn.pipeline_sync()
        results = await self.wait(self._results(len(preparing)))
        self.pgconn.exit_pipeline_mode()  # A connection that does not get this far is in an unknown state.

        answers: list[list[TupleRow]] = []
        for prepared, result in zip(preparing, results, strict=True):
            if result.status == ExecStatus.FATAL_ERROR:
                raise errors.error_from_result(result)
            if prepared:
                known[prepared] = fresh[prepared]
            elif result.ntuples:
                transformer.set_pgresult(result)
                answers.append(transformer.load_rows(0, result.ntuples, tuple))
            else:
                answers.append([])
        transformer.set_pgresult(None)
        return answers

    def _results(self, count: int) -> abc.PQGen[list[PGresult]]:
        yield from generators.send(self.pgconn)
        results = []
        for _ in range(count + 1):  # The last result answers the sync.
            results += (yield from generators.fetch_many(self.pgconn))[:1]
        if len(results) <= count or results.pop().status != ExecStatus.PIPELINE_SYNC:
            raise errors.OperationalError(self.pgconn.get_error_message() or "the connection broke off")
        return results
