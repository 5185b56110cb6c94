"""Takes the client's source files from the `jobrelay` package, so that there is one copy of them."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SHARED = ("jobrelay/__init__.py", "jobrelay/py.typed", "jobrelay/client", "jobrelay/schemas")


class SharedSource(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        project = Path(self.root)
        if not (project / "PKG-INFO").exists():  # An unpacked source distribution holds the files already.
            build_data["force_include"] |= {str(project.parents[1] / path): path for path in SHARED}
