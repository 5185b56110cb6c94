"""Writes a simulator's account as settings."""

import json
from collections.abc import Mapping


def as_toml(value: object) -> str:
    """Write a value as TOML, which spells scalars as JSON does."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_toml(name)} = {as_toml(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
