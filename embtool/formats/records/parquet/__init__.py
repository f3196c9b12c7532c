"""A table as Parquet: a record for each row, with its id, its key and a list for each array."""

from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.formats.interface import Destination, Format, Hints
from embtool.formats.records.encoding import with_gzip
from embtool.storage.inputs import unzipped
from embtool.storage.interface import Location

MAGIC = b"PAR1"


def _recognises(path: Location, head: bytes) -> bool:
    start = unzipped(head)[:5]
    return start.startswith(MAGIC) and not start[4:].isalnum() and start[4:] not in b" ,;\t"


def _read(path: Location, hints: Hints) -> Source:
    from embtool.formats.records.parquet.reader import read

    return read(path)


def _write(source: Source, destination: Destination) -> Sink:
    from embtool.formats.records.parquet.writer import Writer

    return Writer(source, destination)


FORMAT = Format("parquet", _recognises, _read, _write, with_gzip(".parquet"), has_keys=True)
