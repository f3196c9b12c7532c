"""A table as Parquet: a record for each row, with its id, its key and a list for each array."""

from embtool.containers.kinds import Kind
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.formats.interface import Destination
from embtool.formats.records import record_format

DETAILS = b"embtool"  # The key of the table's settings in the schema's metadata.
ID, KEY = "id", "key"


def _write(source: Source, destination: Destination) -> Sink:
    from embtool.formats.records.parquet_writer import Writer

    return Writer(source, destination)


FORMAT = record_format("parquet", {Kind.PARQUET}, _write, [".parquet"])
