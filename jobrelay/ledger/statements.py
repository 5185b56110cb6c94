"""The named statements in `sql/`. Their lists of columns come from the row types, so a field is defined once."""

import re
from importlib.resources import files

from jobrelay.schemas.records import AssetRow, JobRow, Operation, ReviewRow, Task

# These are all that most of a provider's reports change. Writing only them leaves the row's big values where they are.
PROGRESS = (
    "job_id",
    "state",
    "provider_job_id",
    "provider_status",
    "deadline_at",
    "duplicates",
    "latch",
    "run_seconds",
)

# Each table's row type, and its primary key.
_TABLES = {
    "jobs": (JobRow.__struct_fields__, {"job_id"}),
    "progress": (PROGRESS, {"job_id"}),
    "operations": (Operation.__struct_fields__, {"job_id", "kind", "attempt"}),
    "tasks": (Task.__struct_fields__, {"job_id", "kind"}),
    "reviews": (ReviewRow.__struct_fields__, {"review_id"}),
    "assets": (AssetRow.__struct_fields__, {"asset_id"}),
}


def _load() -> dict[str, str]:
    statements = {}
    # A column that only a newer release knows is in neither list, and so keeps its default or its value.
    for table, (fields, key) in _TABLES.items():
        statements[f"{table}_columns"] = ", ".join(f'"{name}"' for name in fields)
        statements[f"{table}_updates"] = ", ".join(
            f'"{name}" = excluded."{name}"' for name in fields if name not in key
        )
    for path in files(__package__).joinpath("sql").iterdir():
        _, *parts = re.split(r"^-- name: (\w+)\n", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            statements[name] = " ".join(re.sub(r"^--.*", "", text, flags=re.MULTILINE).split())

    # `{name}` includes another statement.
    def expanded(text: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda it: expanded(statements[it[1]]) if it[1] in statements else it[0], text)

    return {name: expanded(text) for name, text in statements.items()}


SQL = _load()
