"""Lines of a key and its values between spaces, as in word2vec, fastText and GloVe.

A key may hold spaces, so the values are counted from the end of the line.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from embtool.engine.source import Source
from embtool.errors import BadInput, log
from embtool.formats.interface import Destination
from embtool.formats.records.decoding import Record
from embtool.formats.records.encoding import RowWriter, text_lines
from embtool.storage.delimited import Numbers, is_fraction, is_number, is_whole
from embtool.storage.inputs import Input
from embtool.storage.text import lines
from embtool.tables.table import PARAMETERS

Line = tuple[int, str]
HEADER = re.compile(r"[ \t]*([0-9]{1,18})[ \t]+([0-9]{1,18})[ \t]*")
SAMPLE_LINES = 50
_GAP = re.compile(r"[ \t]+")  # Not any white space: a key may be a no-break space.
# Two decimals in a row within a key: a lost line break has joined two rows, or a value is mistyped.
_VALUES_IN_KEY = re.compile(r"(?:[ \t]+[-+]?[0-9]*[.,][0-9]+(?:[eE][-+]?[0-9]+)?){2}")


def words(line: str) -> list[str]:
    return _GAP.split(line)


def value_count(line: str) -> int:
    """How many numbers end the line. Its first word is never one of them."""
    return sum(1 for _ in itertools.takewhile(is_number, reversed(words(line)[1:])))


def is_title(line: str) -> bool:
    return not value_count(line) and not any(map(is_fraction, words(line)))


def below_titles(stream: Input) -> Iterator[Line]:
    """The lines that are not blank, without the space at their ends."""
    stripped = enumerate((line.rstrip(" \t\n") for line in lines(stream)), 1)
    filled = ((number, line) for number, line in stripped if line)
    for number, line in filled:
        if not is_title(line):
            return itertools.chain([(number, line)], filled)
        log.warning(f"{stream.name}, line {number}: skipped {line[:40]!r} as a title")
    raise BadInput(f"{stream.name} holds no rows.")


def fits(line: str, dim: int) -> bool:
    """Whether it is a key and `dim` values. In `route 66 0.5 0.1`, 66 is not like the values."""
    count, parts = value_count(line), words(line)
    if count <= dim:
        return count == dim
    return all(map(is_whole, parts[-count:-dim])) and not any(map(is_whole, parts[-dim:]))


def common_dim(sample: Sequence[str]) -> int:
    counts = Counter(map(value_count, sample))
    fitting = (dim for dim in sorted(counts) if dim and all(fits(line, dim) for line in sample))
    return next(fitting, counts.most_common(1)[0][0])


def keyed_records(name: str, text: Iterable[Line], dim: int, basis: str) -> Iterator[Record]:
    """`basis` says where `dim` comes from, for the message about a line that disagrees."""
    text, numbers, warned = *_with_numbers(name, text), False
    for number, line in text:
        key, *cells = line.split(" ")
        if len(cells) != dim or "" in cells or "\t" in line:
            if not fits(line, dim):
                raise _misfit(f"{name}, line {number}", line, dim, basis)
            gaps = list(_GAP.finditer(line))
            key, cells = line[: gaps[-dim].start()], words(line)[-dim:]
            if _VALUES_IN_KEY.search(key):
                raise BadInput(
                    f"{name}, line {number}: its key would be {key[:40]!r}, which holds values. "
                    "Is a line break missing, or a value mistyped?"
                )
            if not warned and value_count(line) > dim:
                warned = True
                log.warning(f"{name}, line {number}: took all of {key[:60]!r} as the key")
        yield Record(number, numbers.parse(cells, number), key)


def bare_records(name: str, text: Iterable[Line], dim: int) -> Iterator[Record]:
    text, numbers = _with_numbers(name, text)
    for number, line in text:
        if len(cells := line.split()) != dim:
            raise BadInput(
                f"{name}, line {number}: {len(cells)} values, but the other lines have {dim}."
            )
        yield Record(number, numbers.parse(cells, number))


def _with_numbers(name: str, text: Iterable[Line]) -> tuple[Iterable[Line], Numbers]:
    rest = iter(text)
    sample = list(itertools.islice(rest, SAMPLE_LINES))
    return itertools.chain(sample, rest), Numbers(name, (words(line)[-1] for _, line in sample))


def _misfit(where: str, line: str, dim: int, basis: str) -> BadInput:
    count, parts = value_count(line), words(line)
    if count < dim < len(parts) and (count == 0 or any(map(is_fraction, parts[1 : -count - 1]))):
        return BadInput(f"{where}: {parts[-count - 1][:40]!r} is not a number.")
    hint = " If its key ends in a number, use CSV." if count > dim else ""
    return BadInput(f"{where}: {count} values, but {basis} {dim}.{hint}")


class SpacedWriter(RowWriter):
    """A table without keys gets its ids in their place."""

    def __init__(self, source: Source, destination: Destination) -> None:
        super().__init__(source, destination)
        if self.spec.dtype == np.float64:
            raise BadInput(
                f"table {self.spec.name!r} is float64, but {self.format} holds float32. "
                "Pass --dtype float32, or write .csv or .parquet."
            )

    def write_rows(
        self, ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        self.check_one_line(keys or ())
        for key in keys or ():
            if " " in key or "\t" in key:
                self._check_spaces(key)
        self.stream.write(text_lines(keys or map(str, ids), arrays[PARAMETERS], " "))

    def _check_spaces(self, key: str) -> None:
        if key.endswith((" ", "\t")):
            raise self.refuse_key(key, "which ends in a space")
        if not fits(f"{key} 0.5", 1):
            raise self.refuse_key(key, "whose end would pass for a value")
        if _VALUES_IN_KEY.search(key):
            raise self.refuse_key(key, "which would pass for two joined rows")
