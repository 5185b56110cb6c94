"""The named statements in `sql/`."""

import re
from importlib.resources import files


def _load() -> dict[str, str]:
    statements = {}
    for path in files(__package__).joinpath("sql").iterdir():
        _, *parts = re.split(r"^-- name: (\w+)\n", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            statements[name] = " ".join(re.sub(r"^--.*", "", text, flags=re.MULTILINE).split())
    # `{name}` includes another statement.
    return {
        name: re.sub(r"\{(\w+)\}", lambda it: statements.get(it[1], it[0]), text) for name, text in statements.items()
    }


SQL = _load()
