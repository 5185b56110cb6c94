"""Records of the log that could never be applied as they were read."""

import re
from collections.abc import AsyncIterator
from datetime import datetime
from typing import NamedTuple

from jobrelay.ledger.database import Database
from jobrelay.schemas.names import JOB_ID_PATTERN
from jobrelay.schemas.text import clean_message

PAGE = 100


class NewLetter(NamedTuple):
    record: bytes
    problem: str
    job_id: str | None


class DeadLetter(NamedTuple):
    id: int
    created_at: datetime
    job_id: str | None
    problem: str
    record: bytes


async def add(database: Database, letters: list[NewLetter]) -> None:
    distinct = {letter.record: letter for letter in letters}.values()
    await database.rows(
        "add_dead_letters",
        records=[letter.record for letter in distinct],
        problems=[clean_message(letter.problem) for letter in distinct],
        job_ids=[it.job_id if re.fullmatch(JOB_ID_PATTERN, it.job_id or "") else None for it in distinct],
    )


async def each(database: Database) -> AsyncIterator[DeadLetter]:
    after = 0
    while rows := await database.rows("dead_letters", after=after, limit=PAGE):
        for row in rows:
            yield DeadLetter(*row)
        after = rows[-1][0]


async def get(database: Database, letter_id: int) -> DeadLetter | None:
    rows = await database.rows("dead_letters", after=letter_id - 1, limit=1)
    return DeadLetter(*rows[0]) if rows and rows[0][0] == letter_id else None


async def remove(database: Database, letter_ids: list[int]) -> None:
    await database.rows("remove_dead_letters", ids=letter_ids)
