"""Tables in a `.safetensors` file, with their settings in its metadata.

Its library maps whole files and writes from memory, so the rows are streamed here instead.
"""

import json

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.containers.safetensors import CODES, LENGTH_BYTES, METADATA, open_safetensors
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.formats.arrays.details import details_text, with_details
from embtool.formats.arrays.streams import StreamSink
from embtool.formats.arrays.tables import keyed_readers, source_from_arrays
from embtool.formats.interface import Destination, Format, Hints
from embtool.units import round_up


def _read(container: Container, hints: Hints) -> Source:
    path = container.file()
    arrays, metadata = open_safetensors(path)
    source = source_from_arrays(path, FORMAT.name, arrays)
    return source.with_tables(
        with_details(table, metadata.get(f"embtool/{name}"), path)
        for name, table in source.tables.items()
    )


def _write(source: Source, destination: Destination) -> Sink:
    # Widest first, so that every array starts at a multiple of its item size.
    by_width = sorted(
        keyed_readers(source).items(), key=lambda item: -item[1].row_type.dtype.itemsize
    )
    details = {f"embtool/{name}": details_text(spec) for name, spec in source.specs.items()}
    header: dict[str, object] = {METADATA: details}
    end = 0
    for key, reader in by_width:
        start, end = end, end + reader.rows * reader.row_type.nbytes
        header[key] = {
            "dtype": CODES[reader.row_type.dtype.name],
            "shape": [reader.rows, *reader.row_type.shape],
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text = text.ljust(round_up(len(text), LENGTH_BYTES))
    prologue = len(text).to_bytes(LENGTH_BYTES, "little") + text
    return StreamSink(destination.file(), dict(by_width), prologue)


FORMAT = Format(
    "safetensors",
    {Kind.SAFETENSORS},
    _read,
    _write,
    (".safetensors",),
    arrays=lambda path: open_safetensors(path)[0],
    has_scales=True,
)
