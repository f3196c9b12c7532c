"""Tables in a `.safetensors` file, with their settings in its metadata.

Its library maps whole files and writes from memory, so the rows are streamed here instead.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from embtool.containers.arrays import StoredArray
from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.containers.safetensors import (
    CODES,
    LENGTH_BYTES,
    METADATA,
    open_safetensors,
    parse_header,
)
from embtool.engine.sink import Sink
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, BrokenSource
from embtool.formats.arrays import hugging_face
from embtool.formats.arrays.details import details_text, parse_details, with_details
from embtool.formats.arrays.key_arrays import checked_keys
from embtool.formats.arrays.streams import StreamSink
from embtool.formats.arrays.tables import file_source, keyed_readers, source_from_arrays
from embtool.formats.interface import Destination, Format, Hints, named_together
from embtool.formats.metadata import reading_back
from embtool.rows.readers import RowReader
from embtool.rows.sorting.key_lists import KeyText
from embtool.storage.blobs import MemoryBlob
from embtool.storage.location import Location
from embtool.units import round_up


def _claims(container: Container) -> bool:
    return container.kind is Kind.SAFETENSORS or hugging_face.is_model(container)


def _read(container: Container, hints: Hints) -> Source:
    if container.kind is not Kind.SAFETENSORS:
        return _model_source(container.name, container.stem, hugging_face.open_model(container))
    arrays, metadata = open_safetensors(container.file())
    return _described(file_source(container, FORMAT.name, arrays), arrays, metadata)


def _read_shards(paths: Sequence[Location], hints: Hints) -> Source:
    return _model_source(named_together(paths), paths[0].key.stem, hugging_face.open_shards(paths))


def _model_source(name: str, stem: str, model: hugging_face.Model) -> Source:
    source = source_from_arrays(name, FORMAT.name, model.arrays, stem, keyed=True)
    return _described(replace(source, paths=model.paths), model.arrays, model.metadata)


def _described(
    source: Source, arrays: Mapping[str, StoredArray], metadata: Mapping[str, str]
) -> Source:
    return source.with_tables(
        with_details(
            _with_keys(table, arrays, source.name), metadata.get(f"embtool/{name}"), source.name
        )
        for name, table in source.tables.items()
    )


def _names_of_keys(table: str) -> tuple[str, str]:
    """They lie apart from the table's arrays, where they would be taken for slots."""
    return f"embtool_keys/{table}/ends", f"embtool_keys/{table}/text"


def _with_keys(table: SourceTable, arrays: Mapping[str, StoredArray], file: str) -> SourceTable:
    spec = table.spec
    ends, text = map(arrays.get, _names_of_keys(spec.name))
    if ends is None and text is None:
        return table
    where = f"{file}: table {spec.name!r}"
    if ends is None or text is None:
        raise BrokenSource(f"{where} is damaged: it has only one of the two arrays of its keys.")
    checked = functools.cache(functools.partial(checked_keys, ends, text, spec.rows, where))
    return replace(table, keys=lambda: checked().batches())


def _readers(source: Source) -> dict[str, RowReader]:
    readers = keyed_readers(source)
    for name, table in source.tables.items():
        if table.keys:
            if (taken := f"embtool_keys/{name}") in source.tables:
                raise BadInput(f"table {taken!r} has the place of the keys of {name!r}. Rename it.")
            readers.update(zip(_names_of_keys(name), KeyText(table.keys()).readers(), strict=True))
    return readers


def _write(source: Source, destination: Destination) -> Sink:
    # Widest first, so that every array starts at a multiple of its item size.
    by_width = sorted(_readers(source).items(), key=lambda item: -item[1].row_type.dtype.itemsize)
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
    with reading_back(destination.path):
        _, metadata = parse_header(MemoryBlob(prologue, "it"), len(prologue) + end)
        for name in source.tables:
            parse_details(metadata[f"embtool/{name}"], name, "it")
    return StreamSink(destination.file(), dict(by_width), prologue)


FORMAT = Format(
    "safetensors",
    {Kind.SAFETENSORS, Kind.JSON, Kind.FOLDER, Kind.GLOB},
    _read,
    _write,
    (".safetensors",),
    claims=_claims,
    family=hugging_face.model_of,
    read_family=_read_shards,
    has_keys=True,
    has_scales=True,
)
