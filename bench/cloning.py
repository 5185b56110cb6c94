"""Fills a ledger with copies of real jobs, by set-based SQL.

It finds the tables and columns in the catalog, so the copies follow the schema as that changes.
"""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from psycopg.sql import Literal

from bench.systems.relay import Relay

NAME_LENGTH = 26

_COLUMNS = """
    SELECT attrelid::regclass::text, quote_ident(attname), format_type(atttypid, atttypmod) FROM pg_attribute
    WHERE attnum > 0 AND NOT attisdropped AND attidentity = '' AND attgenerated = '' AND attrelid IN (
        SELECT conrelid FROM pg_constraint WHERE confrelid = 'jobs'::regclass UNION SELECT 'jobs'::regclass)
"""
_INDEXES = """
    SELECT coalesce('ALTER TABLE ' || indrelid::regclass || ' DROP CONSTRAINT ' || conname,
                    'DROP INDEX ' || indexrelid::regclass),
           coalesce('ALTER TABLE ' || indrelid::regclass || ' ADD CONSTRAINT ' || conname || ' '
                    || pg_get_constraintdef(c.oid), pg_get_indexdef(indexrelid))
    FROM pg_index LEFT JOIN pg_constraint c ON conindid = indexrelid AND contype = 'u'
    WHERE NOT indisprimary AND indrelid::regclass::text = ANY(%s)
"""
# The rows are copies of valid ones, so checking each foreign key would only take time.
_BULK = "SET session_replication_role = replica; SET maintenance_work_mem = '512MB'; SET jit = off; "


@dataclass(frozen=True)
class Copies:
    """Of `job`, as the API shows it. Our ids count up, as real ones do, and keys and provider ids are scattered."""

    job: dict[str, Any]
    numbers: range

    @property
    def ordered_names(self) -> list[str]:
        ids = [self.job["job_id"], *(asset["asset_id"] for asset in self.job["output_assets"])]
        return [it.partition("_")[2] for it in ids]

    @property
    def scattered_names(self) -> list[str]:
        return [self.job["provider_job_id"], self.job["request_key"].partition(":")[0]]


def ordered_name(number: int) -> str:
    return str(number).zfill(NAME_LENGTH)


def scattered_name(number: int) -> str:
    return hashlib.md5(str(number).encode(), usedforsecurity=False).hexdigest()[:NAME_LENGTH]


def fill(relay: Relay, wanted: Sequence[Copies], only: Sequence[str] = ()) -> None:
    """With no process running. Open jobs get no poll for a day, so that they stay as they are.

    With `only`, the copies get rows in these tables alone.
    """
    tables: dict[str, dict[str, str]] = {}
    for table, column, kind in relay.sql(_COLUMNS):
        if table in only or not only:
            tables.setdefault(table, {})[column] = kind
    relay.sql("UPDATE tasks SET due_at = now() + interval '1 day'")
    # The longest first, so that both connections have work until the end.
    names = sorted(tables, key=lambda table: relay.sql(f"SELECT count(*) FROM {table}")[0][0], reverse=True)
    with without_indexes(relay, names):
        _two_at_once(relay, ["; ".join(_insert(relay, it, name, tables[name]) for it in wanted) for name in names])
    # As a ledger that grew over weeks would be, and so that neither happens during a timed run.
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(relay.sql, [f"VACUUM (FREEZE, ANALYZE) {name}" for name in names]))
    relay.sql("CHECKPOINT")


def _insert(relay: Relay, copies: Copies, table: str, columns: dict[str, str]) -> str:
    original = f"{table} WHERE job_id = {Literal(copies.job['job_id']).as_string()}"
    renames = dict.fromkeys(copies.ordered_names, "ordered") | dict.fromkeys(copies.scattered_names, "scattered")
    texts = relay.sql(f"SELECT {', '.join(f'string_agg({it}::text, chr(10))' for it in columns)} FROM {original}")[0]
    values = []
    for (column, kind), text in zip(columns.items(), texts, strict=True):
        value = column
        for old in (name for name in renames if name in (text or "")):
            value = f"replace({value}::text, {Literal(old).as_string()}, names.{renames[old]})::{kind}"
        values.append(value)
    # The lateral join keeps each job's rows together, as they lie in a real ledger.
    return f"""
        WITH original AS MATERIALIZED (SELECT * FROM {original})
        INSERT INTO {table} ({", ".join(columns)})
        SELECT copy.* FROM (
            SELECT lpad(n::text, {NAME_LENGTH}, '0') AS ordered, left(md5(n::text), {NAME_LENGTH}) AS scattered
            FROM generate_series({copies.numbers.start}, {copies.numbers.stop - 1}) n OFFSET 0
        ) names, LATERAL (SELECT {", ".join(values)} FROM original OFFSET 0) copy
    """


@contextmanager
def without_indexes(relay: Relay, tables: list[str]) -> Iterator[None]:
    """Building an index afterwards is several times faster than growing it."""
    indexes = relay.sql(_INDEXES, tables)
    relay.sql("; ".join(drop for drop, _ in indexes))
    yield
    _two_at_once(relay, [create for _, create in indexes])


def _two_at_once(relay: Relay, statements: list[str]) -> None:
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(relay.sql, [_BULK + statement for statement in statements]))
