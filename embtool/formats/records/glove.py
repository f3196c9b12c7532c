"""GloVe's text: a key and its values on each line, with no header. Or just the values."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from embtool.engine.source import Source
from embtool.errors import BadInput
from embtool.formats.interface import Format, Hints
from embtool.formats.records import spaced
from embtool.formats.records.decoding import Decoded, Record, check_dim
from embtool.formats.records.encoding import with_gzip
from embtool.storage.delimited import is_fraction, is_number, is_whole
from embtool.storage.inputs import Input, locate, open_input
from embtool.storage.interface import Location
from embtool.storage.text import head_lines

_CSV_CELL = re.compile(
    r"[,;|\t]$|[^0-9][0-9]*[,;|]-?[0-9]+\.[0-9]+$|^[0-9]+[,;|]-?[0-9]+\.|[;|]-?[0-9]+,[0-9]+$"
)


def _looks_like_a_row(line: str) -> bool:
    """It ends in a number after a space, and that space is not just padding in a CSV."""
    before, _, last = line.rpartition(" ")
    if not (before and is_number(last) and "\t" not in last):
        return False
    key = spaced.words(line)[-spaced.value_count(line) - 1]
    return len(key) == 1 < spaced.value_count(line) or not any(
        _CSV_CELL.search(text[-80:]) for text in (key, before.rstrip(" "))
    )


def _recognises(path: Location, head: bytes) -> bool:
    sample = list(itertools.dropwhile(spaced.is_title, head_lines(head)))
    return 2 * sum(map(_looks_like_a_row, sample)) > len(sample)


def _read(path: Location, hints: Hints) -> Source:
    decoded = Decoded(str(path), "line")
    with open_input(path) as stream:
        decoded.add_records(_records(stream))
    return decoded.source(path, FORMAT.name)


def _records(stream: Input) -> Iterator[Record]:
    rest = spaced.below_titles(stream)
    top = list(itertools.islice(rest, spaced.SAMPLE_LINES))
    sample, text = [line for _, line in top], itertools.chain(top, rest)
    if all(is_whole(word) for line in sample for word in line.split()):
        raise BadInput(
            f"{stream.name} holds only whole numbers, so its first column may be keys or values. "
            "Put a line ROWS DIM above keys, or save it as CSV with a header."
        )
    if _is_bare(sample):
        return spaced.bare_records(stream.name, text, len(sample[0].split()))
    check_dim(dim := spaced.common_dim(sample), stream.name)
    return spaced.keyed_records(stream.name, text, dim, "the other lines have")


def _is_bare(sample: Sequence[str]) -> bool:
    """Whether the lines start with values and not with keys, even if one is mistyped."""
    firsts = [spaced.words(line.lstrip(" \t"))[0] for line in sample]
    fractions = sum(map(is_fraction, firsts))
    return 2 * fractions > len(firsts) or (fractions > 0 and all(map(is_number, firsts)))


class _Writer(spaced.SpacedWriter):
    format = "glove"

    def write_rows(
        self, ids: range, keys: Sequence[str] | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        if keys and ids.start == 0 and not _reads_back(keys, min(self.spec.dim, 2)):
            raise self.refuse_key(keys[0], "at its start, where it would be read as something else")
        super().write_rows(ids, keys, arrays)


def _reads_back(keys: Sequence[str], dim: int) -> bool:
    """With no header, only the first lines tell a reader where the keys end."""
    sample = [key + " 0.5" * dim for key in keys[: spaced.SAMPLE_LINES]]
    if keys[0].startswith("\ufeff") or not _recognises(locate("."), "\n".join(sample).encode()):
        return False
    return not _is_bare(sample) and spaced.common_dim(sample) == dim


FORMAT = Format(
    "glove", _recognises, _read, _Writer, with_gzip(".glove"), specificity=-3, has_keys=True
)
