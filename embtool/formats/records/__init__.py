"""The formats with a record for each row: CSV, word2vec, GloVe, JSON Lines, Parquet and Arrow."""

from collections.abc import Callable, Collection

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.formats.interface import Destination, Format, Hints
from embtool.formats.records import text_writers


def _format(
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


def _is_named(destination: Destination, suffix: str) -> bool:
    return destination.path.name.lower().removesuffix(".gz").endswith(suffix)


def _write_csv(source: Source, destination: Destination) -> Sink:
    if _is_named(destination, ".tsv"):
        return text_writers.TsvWriter(source, destination)
    return text_writers.CsvWriter(source, destination)


def _write_word2vec(source: Source, destination: Destination) -> Sink:
    if _is_named(destination, ".bin"):
        return text_writers.BinaryWord2vecWriter(source, destination)
    return text_writers.Word2vecWriter(source, destination)


def _write_parquet(source: Source, destination: Destination) -> Sink:
    from embtool.formats.records.parquet_writer import ParquetWriter

    return ParquetWriter(source, destination)


FORMATS = (
    _format("csv", {Kind.DELIMITED}, _write_csv, [".csv"]),
    _format("tsv", (), text_writers.TsvWriter, [".tsv"]),  # It is read as `csv`.
    _format("glove", {Kind.SPACED}, text_writers.GloveWriter, [".glove"]),
    _format("word2vec", {Kind.WORD2VEC}, _write_word2vec, [".vec", ".w2v"]),
    _format("word2vec-binary", {Kind.WORD2VEC_BINARY}, text_writers.BinaryWord2vecWriter, [".bin"]),
    _format("parquet", {Kind.PARQUET}, _write_parquet, [".parquet"]),
    _format("arrow", {Kind.ARROW_FILE, Kind.ARROW_STREAM}),
    _format("jsonl", {Kind.JSON_LINES}),
)
