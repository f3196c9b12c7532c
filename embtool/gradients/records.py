"""What the forms with a record for each gradient share: their fields, and cutting them in steps."""

import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from embtool.errors import BadInput, log, unknown
from embtool.gradients.steps import Addressees, Sparse, Step

FIELDS = ("id", "grad", "step", "table", "weights")
_SPELLINGS = {"ids": "id", "grads": "grad", "gradient": "grad", "weight": "weights"}

_NUMBERED = re.compile(r"(\D*)(\d{1,9})(\D*)", re.A)


@dataclass(frozen=True)
class Labelled:
    """A piece with its records' `step`, if they have one, and the place of the first of them."""

    step: int | None
    piece: Sparse
    where: str


def field_named(name: str) -> str:
    return _SPELLINGS.get(name, name)


def find_fields(names: Iterable[str], where: str) -> dict[str, int]:
    """The position of each of `FIELDS` among the names, which are from `column_name`."""
    found: dict[str, int] = {}
    for position, name in enumerate(names):
        if (field := field_named(name)) in FIELDS and found.setdefault(field, position) != position:
            raise BadInput(f"{where}: the field {field!r} is given twice.")
    return found


def pass_over(names: Iterable[str], fields: Iterable[str], where: str) -> None:
    """Other fields are left out. One that may be a slip for an absent field is refused."""
    absent = [field for field in FIELDS if field not in fields]
    for name in names:
        if field_named(name) in FIELDS or is_row_index(name):
            continue
        if difflib.get_close_matches(name, absent, cutoff=0.7) or {*name.split("_")} & {*absent}:
            raise unknown("field", name, absent, where)
        log.warning(f"{where}: left out the field {name!r}")


def in_dimension_order(columns: Sequence[int], names: Sequence[str]) -> list[int]:
    """Columns such as g0, g1, g10, g2 go by their numbers; any others, as they come."""
    matches = {at: match for at in columns if (match := _NUMBERED.fullmatch(names[at]))}
    if len(matches) < len(columns) or len({match.group(1, 3) for match in matches.values()}) > 1:
        return list(columns)
    return sorted(columns, key=lambda at: int(matches[at][2]))


def is_row_index(name: str) -> bool:
    """Whether this is the column of row numbers that pandas adds."""
    return name in ("", "unnamed:_0") or name.startswith("__index_level_")


def record_steps(pieces: Iterable[Labelled], where: str, to: Addressees) -> Iterator[Step]:
    """Neighbours with the same `step` are one step. Without the field, so is the whole file."""
    latest: dict[str, tuple[int | None, int]] = {}

    def checked(items: Iterable[Labelled], number: int) -> Iterator[Sparse]:
        for item in items:
            name = item.piece.table
            step, seen_in = latest.get(name, (None, number))
            if seen_in != number and (step is None or item.step is None):
                raise BadInput(
                    f"{item.where}: table {name!r}: some records have a step and some have none."
                )
            if seen_in != number and (item.step or 0) <= (step or 0):
                order = "comes again" if item.step == step else f"comes after step {step}"
                raise BadInput(
                    f"{item.where}: table {name!r}: step {item.step} {order}. "
                    "Sort the records by step."
                )
            latest[name] = item.step, number
            yield item.piece

    for number, (_, items) in enumerate(itertools.groupby(pieces, lambda item: item.step)):
        yield checked(items, number)
    if not latest:
        raise to.nothing_for_them(where)
