"""Writes the generated contracts into docs/contracts."""

import json
from pathlib import Path

from jobrelay.schemas.contracts import documents

FOLDER = Path(__file__).parents[2] / "docs" / "contracts"

if __name__ == "__main__":
    for name, document in documents().items():
        (FOLDER / name).write_text(json.dumps(document, indent=2) + "\n")
