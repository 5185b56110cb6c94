"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Settings file. Default: $JOBRELAY_CONFIG, or jobrelay.toml if it exists."),
]
Port = Annotated[int | None, typer.Option(min=0, max=65535, help="HTTP port; 0 takes a free one. Default: 8700.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON. A list is one object a line.")]
Limit = Annotated[int, typer.Option(min=0, help="How many at most; 0 is all.")]
Tenant = Annotated[str | None, typer.Option(help="Only this tenant's. For operators.")]
Provider = Annotated[str | None, typer.Option(help="Only this account's.")]
