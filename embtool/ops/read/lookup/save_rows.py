"""`save_rows`: writing the result of a lookup as `.npy` or `.npz`, in bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from embtool.engine.group import ALONE
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.errors import BadInput
from embtool.formats.arrays.npy import npy_sink
from embtool.formats.arrays.npz import NpzSink
from embtool.ops.outputs import check_outputs, destination_for, write_output
from embtool.ops.read.lookup.lookup import Rows
from embtool.ops.sources import as_list
from embtool.rows.sorting.reorder import Spool
from embtool.storage.inputs import PathLike, locate
from embtool.tables.table import PARAMETERS, RowType


def save_rows(
    batches: Iterable[Rows],
    path: PathLike,
    *,
    where: bool = False,
    inputs: PathLike | Iterable[PathLike] = (),
    run: Run = DEFAULT_RUN,
) -> int:
    """Write what `lookup_batches` gives to `.npy` or `.npz`, and return how many rows that is.

    An `.npz` holds `ids`, `parameters` and the slots; `offsets` for bags; and with `where`,
    `host`, `shard` and `offset`. `path` may not overlap any of `inputs`.
    """
    run = replace(run, group=ALONE)  # The rows are this process's own.
    destination, sources = destination_for(path, run), [locate(name) for name in as_list(inputs)]
    output = destination.file()
    suffix = ".npy" if output.is_stdout else destination.path.key.suffix.lower()
    if suffix not in (".npy", ".npz"):
        raise BadInput(f"--output must end in .npy or .npz, or be -, not {path}.")
    check_outputs([output], sources, run)
    spools: dict[str, Spool] = {}  # A header states its array's length, so the rows must wait.
    for arrays in _named_arrays(batches, path, where=where, is_npz=suffix == ".npz"):
        for name, values in arrays.items():
            if values.dtype.name == "bfloat16":  # NumPy has no name for it. This loses nothing.
                values = values.astype(np.float32)
            spools.setdefault(name, Spool(RowType(values.dtype, values.shape[1:]))).append(values)
    readers = {name: spool.reader() for name, spool in spools.items()}
    if suffix == ".npz":
        write_output(NpzSink(output, readers), sources, run)
    else:
        write_output(npy_sink(output, PARAMETERS, readers[PARAMETERS]), sources, run)
    return readers[PARAMETERS].rows


def _named_arrays(
    batches: Iterable[Rows], path: PathLike, *, where: bool, is_npz: bool
) -> Iterator[dict[str, np.ndarray]]:
    """Yield what each batch adds to the file's arrays."""
    done = 0
    for number, rows in enumerate(batches):
        if (where or len(rows.arrays) > 1) and not is_npz:
            raise BadInput("an .npy holds parameters alone. For more, write an .npz.")
        arrays = {"ids": rows.ids, **(rows.where() if where else {})}
        if rows.offsets is not None:
            # A later batch's first offset repeats the last one of the batch before it.
            arrays["offsets"] = done + (rows.offsets[1:] if number else rows.offsets)
        if clashes := sorted(arrays.keys() & rows.arrays.keys()):
            raise BadInput(
                f"table {rows.table.name!r}: the slot {clashes[0]!r} would clash in {path}."
            )
        done += len(rows.ids)
        yield {**arrays, **rows.arrays} if is_npz else {PARAMETERS: rows.parameters}
