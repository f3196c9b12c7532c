"""The grammar of word2vec, fastText and GloVe: a key and its values, with spaces between them.

A key may hold spaces, so the values are counted from the end of the line.
"""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from embtool.containers.spelling import is_fraction, is_number, is_whole

HEADER = re.compile(r"[ \t]*([0-9]{1,18})[ \t]+([0-9]{1,18})[ \t]*")
BINARY_HEADER = re.compile(rb"([0-9]{1,18}) ([0-9]{1,18}) ?\r?\n")
BINARY_VALUE = np.dtype("<f4")
CONTROL = re.compile(b"[\0-\x1f]")  # No key of the binary form has one.
GAP = re.compile(r"[ \t]+")  # Not any white space: a key may be a no-break space.
# The end of a word that is really cells of a CSV row, as in `a,` or `a:0.5` or `a;0,5`.
_ENDS_IN_A_CELL = re.compile(
    r"[,;|\t]$|[^0-9][0-9]*[,;|:]-?[0-9]+\.[0-9]+(?:e[-+]?[0-9]+)?$|^[0-9]+[,;|:]-?[0-9]+\."
    r"|[;|]-?[0-9]+,[0-9]+$"
)
# Two decimals in a row within a key: a lost line break has joined two rows, or a value is mistyped.
VALUES_IN_KEY = re.compile(r"(?:[ \t]+[-+]?[0-9]*[.,][0-9]+(?:[eE][-+]?[0-9]+)?){2}")
_ENDS_IN_A_WHOLE_CELL = re.compile(r"[,;|:]-?[0-9]+$")


def words(line: str) -> list[str]:
    return GAP.split(line)


def value_count(line: str) -> int:
    """How many numbers end the line. Its first word is never one of them."""
    return sum(1 for _ in itertools.takewhile(is_number, reversed(words(line)[1:])))


def is_title(line: str) -> bool:
    return not value_count(line) and not any(map(is_fraction, words(line)))


def fits(line: str, dim: int) -> bool:
    """Whether it is a key and `dim` values. In `route 66 0.5 0.1`, 66 is not like the values."""
    count, parts = value_count(line), words(line)
    if count <= dim:
        return count == dim
    return all(map(is_whole, parts[-count:-dim])) and not any(map(is_whole, parts[-dim:]))


def common_dim(lines: Sequence[str]) -> int:
    """The width that all the lines fit, or else the most usual one."""
    counts = Counter(map(value_count, lines))
    fitting = (dim for dim in sorted(counts) if dim and all(fits(line, dim) for line in lines))
    return next(fitting, counts.most_common(1)[0][0])


def has_no_keys(lines: Sequence[str]) -> bool:
    """Whether the lines start with values, as `numpy.savetxt`'s do, even if one is mistyped."""
    firsts = [words(line.lstrip(" \t"))[0] for line in lines]
    fractions = sum(map(is_fraction, firsts))
    return 2 * fractions > len(firsts) or (fractions > 0 and all(map(is_number, firsts)))


def are_rows(lines: Sequence[str]) -> bool:
    """Whether most of the lines below any titles are rows of this kind."""
    rows = list(itertools.dropwhile(is_title, lines))
    return 2 * sum(map(_is_row, rows)) > len(rows)


def _is_row(line: str) -> bool:
    """Whether it ends in a number after a space, and is not a row of CSV with spaces in it."""
    before, _, last = line.rpartition(" ")
    if not (before and is_number(last) and "\t" not in last):
        return False
    count = value_count(line)
    key, *values = words(line)[-count - 1 :]
    if len(key) == 1 and count > 1:  # GloVe has the key `,`.
        return True
    if all(map(is_whole, values)) and _ENDS_IN_A_WHOLE_CELL.search(key[-80:]):
        return False
    return not any(_ENDS_IN_A_CELL.search(text[-80:]) for text in (key, before.rstrip(" ")))
