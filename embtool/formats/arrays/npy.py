"""NumPy's `.npy`: one array, or a directory with `parameters.npy` and a file for each slot."""

import io

import numpy as np

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.containers.numpy_files import npy_arrays
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput, listed, log
from embtool.formats.arrays.streams import StreamSink
from embtool.formats.arrays.tables import file_source
from embtool.formats.interface import Destination, Format, Hints
from embtool.rows.readers import RowReader
from embtool.storage.publishing import Output
from embtool.tables.table import PARAMETERS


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


def _claims(container: Container) -> bool:
    return container.kind is Kind.NPY or f"{PARAMETERS}.npy" in container.names


def _read(container: Container, hints: Hints) -> Source:
    return file_source(container, FORMAT.name, npy_arrays(container.file()))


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


FORMAT = Format(
    "npy",
    {Kind.NPY, Kind.FOLDER},
    _read,
    _write,
    (".npy",),
    claims=_claims,
)
