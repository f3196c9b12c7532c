"""Writing the result of a lookup as `.npy` or `.npz`, in bounded memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from embtool.engine.group import ALONE
from embtool.engine.run import Run
from embtool.errors import BadInput
from embtool.formats.arrays.npy import npy_sink
from embtool.formats.arrays.npz import NpzSink
from embtool.ops.outputs import check_outputs, destination_for, write_output
from embtool.rows.sorting.reorder import Spool
from embtool.storage.inputs import PathLike
from embtool.storage.interface import Location
from embtool.tables.table import PARAMETERS, RowType


def save_arrays(
    batches: Iterable[Mapping[str, np.ndarray]],
    path: PathLike,
    inputs: Sequence[Location],
    run: Run,
) -> int:
    """An `.npz` gets every array; an `.npy` or stdout, `parameters`. Returns how many rows."""
    run = replace(run, group=ALONE)  # The rows are this process's own.
    destination = destination_for(path, run)
    output = destination.file()
    suffix = ".npy" if output.is_stdout else destination.path.key.suffix.lower()
    if suffix not in (".npy", ".npz"):
        raise BadInput(f"--output must end in .npy or .npz, or be -, not {path}.")
    check_outputs([output], inputs, run)
    spools: dict[str, Spool] = {}  # A header states its array's length, so the rows must wait.
    for arrays in batches:
        for name in arrays if suffix == ".npz" else [PARAMETERS]:
            values = arrays[name]
            if values.dtype.name == "bfloat16":  # NumPy has no name for it. This loses nothing.
                values = values.astype(np.float32)
            spools.setdefault(name, Spool(RowType(values.dtype, values.shape[1:]))).append(values)
    readers = {name: spool.reader() for name, spool in spools.items()}
    if suffix == ".npz":
        write_output(NpzSink(output, readers), inputs, run)
    else:
        write_output(npy_sink(output, PARAMETERS, readers[PARAMETERS]), inputs, run)
    return readers[PARAMETERS].rows
