"""word2vec's text, which is fastText's `.vec` too: a line `ROWS DIM`, then a line for each key."""

from embtool.containers.kinds import Kind
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.formats.interface import Destination
from embtool.formats.records import record_format, word2vec_binary
from embtool.formats.records.encoding import SpacedWriter, is_named


class _Writer(SpacedWriter):
    format = "word2vec"

    def write_header(self) -> None:
        self.stream.write(b"%d %d\n" % (self.spec.rows, self.spec.dim))


def _write(source: Source, destination: Destination) -> Sink:
    writer = word2vec_binary.Writer if is_named(destination, ".bin") else _Writer
    return writer(source, destination)


FORMAT = record_format("word2vec", {Kind.WORD2VEC}, _write, [".vec", ".w2v"])
