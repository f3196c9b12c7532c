"""How names, numbers and lists are written in text.

These functions look at one cell, as in a file's first rows. `cells` converts whole columns.
"""

import functools
import re
from collections.abc import Sequence

from embtool.errors import BadInput, unknown

# Patterns that Python's `re` and Arrow's RE2 read alike.
NUMBER = r"(?i)[+−-]?(?:(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:e[+−-]?[0-9]+)?|nan|inf|infinity)"
INTEGER = r"([+-]?[0-9]{1,4000})(?:[.,]0{1,2})?"  # `7.0` is 7, but `7.000` may be 7,000.
THOUSANDS = r"[+−-]?[1-9][0-9]{0,2},[0-9]{3}"
ELISION = "..."  # NumPy prints this in place of most of a long array.

_NUMBER, _INTEGER, _THOUSANDS = map(re.compile, (NUMBER, INTEGER, THOUSANDS))
_WHOLE = re.compile(r"[+−-]?[0-9]+")
_LIST_GAP = re.compile(r"[,;\s]+")
# Text that already has apostrophes before a formula gets one more, so that the guard can be undone.
_FORMULA = re.compile(r"'*(?:\s*[=+@-]|\t)")


@functools.lru_cache(maxsize=1024)
def column_name(text: str) -> str:
    """A header cell or a JSON key as it is compared: `Max IDs ` is `max_ids`."""
    return "_".join(text.removeprefix("# ").casefold().split())  # NumPy heads a file with "# ".


def position_of(name: str, names: Sequence[str], where: str) -> int:
    """Which of the columns has this name: exactly, or else but for case and spaces."""
    found = [at for at, other in enumerate(names) if other == name] or [
        at for at, other in enumerate(names) if column_name(other) == column_name(name)
    ]
    if not found:
        raise unknown("column", name, [other[:40] for other in names], where)
    if len(found) > 1:
        raise BadInput(f"{where} has {len(found)} columns named {name!r}.")
    return found[0]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_whole(cell: str) -> bool:
    """Whether it is written as a whole number: `7`, but not `7.0`."""
    return _WHOLE.fullmatch(cell.strip()) is not None


def is_integer(cell: str) -> bool:
    """Whether `parse_integer` takes it."""
    return _INTEGER.fullmatch(cell.strip()) is not None


def is_fraction(cell: str) -> bool:
    """Whether it is written with a decimal mark. `nan` and `1e5` could be words."""
    return ("." in cell or "," in cell) and is_number(cell) and not cell.strip().endswith(",")


def has_decimal_comma(cell: str) -> bool:
    """Whether it is a number whose comma cannot be one that marks thousands."""
    return "," in cell and is_number(cell) and not _THOUSANDS.fullmatch(cell.strip())


def is_list(cell: str) -> bool:
    """Whether it is a list of numbers, as in `[0.5, 1.5]` or `0.5 1.5`."""
    items = _LIST_GAP.split(cell.strip().removeprefix("[").removesuffix("]").strip())
    if is_number(cell) or (len(items) == 1 and "[" not in cell):
        return False
    return is_number(items[0]) and all(is_number(item) or item == ELISION for item in items)


def parse_integer(cell: str, where: str) -> int:
    """A whole number, never read through a float."""
    match = _INTEGER.fullmatch(cell.strip())
    if not match:
        raise BadInput(f"{where}: {cell[:40]!r} is not a whole number in plain digits.")
    return int(match[1])


def guard(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run."""
    return "'" + text if _FORMULA.match(text) else text


def unguard(cell: str) -> str:
    """Return the text that `guard` was given."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
