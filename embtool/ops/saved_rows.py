"""Writing the result of a lookup as `.npy` or `.npz`, in bounded memory."""

import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from embtool.core.dtypes import raw_bytes
from embtool.core.errors import BadInput
from embtool.core.tables import PARAMETERS, RowType
from embtool.engine.rows import FileRows
from embtool.formats.npy import header_for
from embtool.ops.writing import check_output
from embtool.storage.files import Scratch
from embtool.storage.outputs import Output, publishing


class _Spool:
    """An array that grows in scratch, since its header has to state its length."""

    def __init__(self, row_type: RowType) -> None:
        self.rows = 0
        self._row_type = row_type
        self._scratch = Scratch()

    def append(self, values: np.ndarray) -> None:
        self._scratch.append(raw_bytes(np.ascontiguousarray(values)))
        self.rows += len(values)

    def write(self, name: str, out: IO[bytes]) -> None:
        reader = FileRows(self._scratch, 0, self.rows, self._row_type)
        out.write(header_for(name, reader))
        for chunk in reader.chunks():
            out.write(raw_bytes(chunk))


def save_arrays(
    batches: Iterable[Mapping[str, np.ndarray]], output: Output, inputs: Iterable[Path]
) -> int:
    """An `.npz` gets every array; an `.npy` or stdout, `parameters`. Returns how many rows."""
    suffix = ".npy" if output.is_stdout else output.path.suffix.lower()
    if suffix not in (".npy", ".npz"):
        raise BadInput(f"--output must end in .npy or .npz, or be -, not {output.path}.")
    check_output(output, inputs)
    spools: dict[str, _Spool] = {}
    for arrays in batches:
        for name in arrays if suffix == ".npz" else [PARAMETERS]:
            values = arrays[name]
            if values.dtype.name == "bfloat16":  # NumPy has no name for it. This loses nothing.
                values = values.astype(np.float32)
            spools.setdefault(name, _Spool(RowType(values.dtype, values.shape[1:]))).append(values)
    with publishing([output]):
        if suffix == ".npy":
            spools[PARAMETERS].write(PARAMETERS, output.stream())
        else:
            _write_archive(spools, output.stream())
    return spools[PARAMETERS].rows


def _write_archive(spools: Mapping[str, _Spool], out: IO[bytes]) -> None:
    with zipfile.ZipFile(out, "w") as archive:
        for name, spool in spools.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                spool.write(name, member)
