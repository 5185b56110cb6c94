"""The small files that local servers keep beside their data."""

import os
import secrets
from pathlib import Path


def write_private(path: Path, text: str) -> None:
    """Replace a file whole or not at all, readable by its owner alone."""
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def remembered_secret(path: Path) -> str:
    """A random secret, made on first use, that needs no quoting in a URL, a shell or SQL."""
    if not path.exists():
        write_private(path, secrets.token_hex(20))
    return path.read_text().strip()
