"""word2vec's text, which is fastText's `.vec` too: a line `ROWS DIM`, then a line for each key."""

import itertools

from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput
from embtool.formats.interface import Destination, Format, Hints
from embtool.formats.records import spaced, word2vec_binary
from embtool.formats.records.decoding import Decoded, check_dim
from embtool.formats.records.encoding import is_named, with_gzip
from embtool.storage.inputs import open_input
from embtool.storage.interface import Location
from embtool.storage.text import head_lines


def _recognises(path: Location, head: bytes) -> bool:
    first = next(itertools.dropwhile(spaced.is_title, head_lines(head)), "")
    return spaced.HEADER.fullmatch(first) is not None


def _read(path: Location, hints: Hints) -> Source:
    decoded = Decoded(str(path), "line")
    with open_input(path) as stream:
        text = spaced.below_titles(stream)
        number, first = next(text)
        if not (header := spaced.HEADER.fullmatch(first)):
            raise BadInput(f"{path}, line {number}: expected the header ROWS DIM.")
        rows, dim = map(int, header.groups())
        check_dim(dim, str(path))
        decoded.add_records(spaced.keyed_records(str(path), text, dim, "the header says"))
    word2vec_binary.check_count(path, rows, len(decoded))
    return decoded.source(path, FORMAT.name)


class _Writer(spaced.SpacedWriter):
    format = "word2vec"

    def write_header(self) -> None:
        self.stream.write(b"%d %d\n" % (self.spec.rows, self.spec.dim))


def _write(source: Source, destination: Destination) -> Sink:
    writer = word2vec_binary.Writer if is_named(destination, ".bin") else _Writer
    return writer(source, destination)


FORMAT = Format(
    "word2vec", _recognises, _read, _write, with_gzip(".vec", ".w2v"), specificity=-2, has_keys=True
)
