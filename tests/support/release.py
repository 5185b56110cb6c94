"""Release 0.1.0, taken from this repository's history and run on this environment's libraries."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

COMMIT = "1cfd324"


def released_command(folder: Path) -> list[str]:
    """Unpack it into `folder`, and return what stands for `jobrelay`."""
    archive = ["git", "archive", COMMIT, "jobrelay"]
    source = subprocess.run(archive, cwd=Path(__file__).parents[2], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(source)) as files:
        files.extractall(folder, filter="data")
    program = f"import sys; sys.path.insert(0, {str(folder)!r}); import jobrelay.cli.main as m; m.main()"
    return [sys.executable, "-c", program]
