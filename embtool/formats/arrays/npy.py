"""NumPy's `.npy`: one array, or a directory with `parameters.npy` and a file for each slot."""

import fnmatch
import io
import tokenize
from typing import IO

import numpy as np

from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput, BrokenSource, listed, log
from embtool.formats.arrays.streams import StreamSink
from embtool.formats.arrays.tables import (
    array_in_file,
    check_fits,
    pickled_array,
    source_from_arrays,
)
from embtool.formats.interface import Destination, Format, Hints, StoredArray
from embtool.rows.readers import RowReader
from embtool.storage.interface import Location
from embtool.storage.publishing import Output
from embtool.tables.table import PARAMETERS

_MOST_HEADER_BYTES = 1 << 16


def read_header(stream: IO[bytes], where: object) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """The shape, whether the order is Fortran's, the dtype and the header's length."""
    head = io.BytesIO(stream.read(_MOST_HEADER_BYTES))
    try:
        major, _ = np.lib.format.read_magic(head)
        parse = (
            np.lib.format.read_array_header_1_0
            if major == 1
            else np.lib.format.read_array_header_2_0
        )
        shape, fortran, dtype = parse(head)
        if any(type(size) is not int for size in shape):  # NumPy lets True pass for 1.
            raise ValueError
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        raise BrokenSource(
            f"{where} has no whole .npy header. Is it cut short or damaged?"
        ) from None
    if dtype.kind == "V" and dtype.itemsize == 2 and not dtype.names:
        raise BadInput(
            f"{where} holds 2-byte values of no recorded type, which is how NumPy saves bfloat16. "
            "Save it as .safetensors, or as float32."
        )
    return shape, fortran, dtype, head.tell()


def header_for(key: str, reader: RowReader) -> bytes:
    dtype = reader.row_type.dtype
    if dtype.name == "bfloat16":
        raise BadInput(
            f"{key} is bfloat16, which NumPy's formats cannot record. "
            "Pass --dtype float32, or write .safetensors or .h5."
        )
    header = io.BytesIO()
    shape = (reader.rows, *reader.row_type.shape)
    np.lib.format.write_array_header_1_0(
        header, {"descr": dtype.str, "fortran_order": False, "shape": shape}
    )
    return header.getvalue()


def _array(path: Location) -> StoredArray:
    file = path.open()
    shape, fortran, dtype, offset = read_header(file.stream(), path)
    if dtype.hasobject:
        return pickled_array(shape, path)
    check_fits(shape, dtype, file.size - offset, path)
    return array_in_file(file, offset, shape, dtype, fortran)


def _arrays(path: Location) -> dict[str, StoredArray]:
    names = fnmatch.filter(path.names(), "[!.]*.npy")
    files = [path / name for name in names] if path.is_folder() else [path]
    return {file.key.stem: _array(file) for file in files}


def _recognises(path: Location, head: bytes) -> bool:
    return head.startswith(np.lib.format.MAGIC_PREFIX) or (path / f"{PARAMETERS}.npy").is_file()


def _read(path: Location, hints: Hints) -> Source:
    return source_from_arrays(path, FORMAT.name, _arrays(path))


def _write(source: Source, destination: Destination) -> Sink:
    if len(source.tables) > 1:
        raise BadInput(
            f"a .npy file holds one array, but {source.name} has several tables: "
            f"{listed(source.tables)}. Pick one with --table, or write .npz."
        )
    ((name, table),) = source.tables.items()
    if table.spec.slots:
        log.warning(f"a .npy file holds only parameters: left out {listed(table.spec.slots)}")
    return npy_sink(destination.file(), name, table.readers[PARAMETERS])


def npy_sink(output: Output, name: str, reader: RowReader) -> Sink:
    return StreamSink(output, {name: reader}, header_for(f"table {name!r}", reader))


FORMAT = Format("npy", _recognises, _read, _write, (".npy",), arrays=_arrays)
