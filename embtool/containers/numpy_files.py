"""The arrays in NumPy's files: `.npy`, and `.npz`, which is a zip archive of them."""

import fnmatch
import io
import threading
import tokenize
import zipfile
from typing import IO

import numpy as np

from embtool.containers import zips
from embtool.containers.arrays import (
    StoredArray,
    array_in_file,
    check_fits,
    lazy_array,
    pickled_array,
)
from embtool.errors import BadInput, BrokenSource
from embtool.storage.location import Location

NPY_SUFFIX = ".npy"
_MOST_HEADER_BYTES = 1 << 16
_parsing = threading.Lock()  # NumPy uses `ast`, which in Python 3.11 can fail on two threads.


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
        with _parsing:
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


def _npy_array(path: Location) -> StoredArray:
    file = path.open()
    shape, fortran, dtype, offset = read_header(file.stream(), path)
    if dtype.hasobject:
        return pickled_array(shape, path)
    check_fits(shape, dtype, file.size - offset, path)
    return array_in_file(file, offset, shape, dtype, fortran)


def npy_arrays(path: Location) -> dict[str, StoredArray]:
    """The array of a file, or of each `.npy` file in a folder, by the file's name."""
    names = fnmatch.filter(path.names(), "[!.]*.npy")
    files = [path / name for name in names] if path.is_folder() else [path]
    return {file.key.stem: _npy_array(file) for file in files}


def npz_arrays(path: Location) -> dict[str, StoredArray]:
    members, arrays = zips.ZipMembers(path), {}
    with zips.open_zip(path) as archive:
        for member in archive.infolist():
            key = member.filename.removesuffix(NPY_SUFFIX)
            if key in arrays:
                raise BadInput(f"{path} holds {key!r} twice.")
            if key != member.filename:
                with members.open(archive, member) as stream:
                    arrays[key] = _member_array(members, member, stream, f"{path}: {key!r}")
    return arrays


def _member_array(
    members: zips.ZipMembers, member: zipfile.ZipInfo, stream: IO[bytes], where: str
) -> StoredArray:
    shape, fortran, dtype, header_bytes = read_header(stream, where)
    if dtype.hasobject:
        return pickled_array(shape, where)
    check_fits(shape, dtype, member.file_size - header_bytes, where)

    def locate() -> StoredArray:
        return array_in_file(members.locate(member), header_bytes, shape, dtype, fortran)

    return lazy_array(shape, dtype, locate, members.costs_of(member))
