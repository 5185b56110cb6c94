"""Records of the log that could never be applied as they were read."""

import hashlib
import re
from collections.abc import AsyncIterator, Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from jobrelay.ledger import actions
from jobrelay.ledger.database import Database
from jobrelay.schemas.actions import Action
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import JOB_ID_PATTERN
from jobrelay.schemas.text import clean_message

# A record may be as large as Kafka allows, so few are loaded at once.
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

    @property
    def text(self) -> str:
        return self.record.decode(errors="backslashreplace")


async def add(database: Database, letters: list[NewLetter]) -> None:
    distinct = {letter.record: letter for letter in letters}.values()
    await database.rows(
        "add_dead_letters",
        records=[letter.record for letter in distinct],
        problems=[clean_message(letter.problem) for letter in distinct],
        job_ids=[it.job_id if re.fullmatch(JOB_ID_PATTERN, it.job_id or "") else None for it in distinct],
    )


async def ids(database: Database, limit: int | None = None) -> list[int]:
    """Oldest first."""
    return [letter_id for (letter_id,) in await database.rows("dead_letter_ids", limit=limit)]


async def pages(database: Database, letter_ids: Sequence[int]) -> AsyncIterator[list[DeadLetter]]:
    """Load those of these letters that exist, oldest first."""
    in_order = sorted(set(letter_ids))
    for start in range(0, len(in_order), PAGE):
        rows = await database.rows("dead_letters", ids=in_order[start : start + PAGE])
        yield [DeadLetter(*row) for row in rows]


async def get(database: Database, letter_id: int) -> DeadLetter:
    for row in await database.rows("dead_letters", ids=[letter_id]):
        return DeadLetter(*row)
    raise Refusal(404, "dead_letter_not_found", f"There is no dead letter {letter_id}.")


async def remove(database: Database, records: Collection[bytes], action: Action | None = None) -> None:
    if hashes := [hashlib.sha256(record).digest() for record in records]:
        await actions.change(database, action, "remove_dead_letters", hashes=hashes)
