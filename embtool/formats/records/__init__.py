"""The formats with a record for each row: CSV, word2vec, GloVe, JSON Lines, Parquet and Arrow."""

from collections.abc import Callable, Collection

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.formats.interface import Destination, Format, Hints


def record_format(
    name: str,
    kinds: Collection[Kind],
    write: Callable[[Source, Destination], Sink] | None = None,
    suffixes: Collection[str] = (),
) -> Format:
    """A format that the one reader of records reads. It is written gzipped under a `.gz` name."""

    def read(container: Container, hints: Hints) -> Source:
        from embtool.formats.records.reading import read_table

        return read_table(container, name)

    all_suffixes = (*suffixes, *(f"{suffix}.gz" for suffix in suffixes))
    return Format(name, kinds, read, write, all_suffixes, has_parts=True, has_keys=True)
