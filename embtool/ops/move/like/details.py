"""What `store --like` reports."""

from typing import TypedDict


class MatchedTable(TypedDict):
    table: str
    rows_copied: int
    rows_kept: int
    slots: str  # copied, converted or kept


class DenseArrays(TypedDict):
    """The keys of the template's carried arrays."""

    copied: list[str]
    kept: list[str]


class LikeDetails(TypedDict, total=False):
    """`dense` comes only when the carried arrays are taken from the source."""

    matched: list[MatchedTable]
    untouched: list[str]
    dense: DenseArrays
