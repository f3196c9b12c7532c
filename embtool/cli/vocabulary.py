"""The flags and the summary that `resize` and `remap` share."""

from collections.abc import Mapping
from typing import Annotated, cast

import typer

from embtool.ops.change.vocabulary import RowCounts
from embtool.units import counted

InitOption = Annotated[str, typer.Option(metavar="HOW", help="New rows: normal, uniform or zeros.")]
SeedOption = Annotated[int, typer.Option(metavar="N", help="The same new rows in any layout.")]


def row_counts(details: Mapping[str, object]) -> str:
    """Say how many rows the table now has, and how many were kept, added and dropped."""
    counts = cast(RowCounts, details)
    return (
        f"{counts['tables'][0]} has {counted(counts['rows'], 'row')}: "
        f"{counts['kept']:,} kept, {counts['new']:,} new, {counts['dropped']:,} dropped"
    )
