"""What `resize` and `remap` share."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from embtool.core.sizes import counted

InitOption = Annotated[str, typer.Option(metavar="HOW", help="New rows: normal, uniform or zeros.")]
SeedOption = Annotated[int, typer.Option(metavar="N", help="The same new rows in any layout.")]


def row_counts(details: Mapping[str, Any]) -> str:
    counts = ", ".join(f"{details[kind]:,} {kind}" for kind in ("kept", "new", "dropped"))
    return f"{details['tables'][0]} has {counted(details['rows'], 'row')}: {counts}"
