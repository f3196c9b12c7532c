"""Finding a format by name, by suffix or by content."""

import functools
import importlib
from collections.abc import Mapping

from embtool.containers.arrays import StoredArray
from embtool.containers.detect import Container, open_container
from embtool.containers.kinds import WAYS_OUT, Kind
from embtool.containers.numpy_files import NPY_SUFFIX, npy_arrays
from embtool.errors import BadInput, listed, unknown
from embtool.formats import records
from embtool.formats.interface import Format
from embtool.storage.location import Location
from embtool.tables.table import PARAMETERS

# The first format that claims a container reads it, so a special case precedes its general one.
_MODULES = (
    "checkpoints.tensorflow",  # A data file is raw numbers, which may look like anything.
    "checkpoints.keras",
    "checkpoints.hashed",
    "checkpoints.torch.dcp",
    "shards.per_shard",
    "checkpoints.orbax",
    "shards.shard_files",
    "arrays.h5",
    "arrays.npy",
    "arrays.npz",
    "arrays.safetensors",
    "checkpoints.torch",  # A folder of safetensors often has an `optimizer.pt` too.
)


@functools.cache
def all_formats() -> dict[str, Format]:
    found = [importlib.import_module(f"embtool.formats.{name}").FORMAT for name in _MODULES]
    # The formats of records come last, since they take any folder whose first part holds records.
    return {item.name: item for item in (*found, *records.FORMATS)}


def writable_formats() -> dict[str, Format]:
    return {name: item for name, item in sorted(all_formats().items()) if item.write}


def format_by_suffix(path: Location) -> Format | None:
    name = path.name.lower()
    matches = [
        (len(suffix), item)
        for item in all_formats().values()
        for suffix in item.suffixes
        if name.endswith(suffix)
    ]
    return max(matches, key=lambda match: match[0])[1] if matches else None


def format_to_write(path: Location, name: str | None) -> Format:
    writable = writable_formats()
    if name is not None:
        if name not in writable:
            raise unknown("format", name, writable)
        return writable[name]
    by_suffix = format_by_suffix(path)
    if by_suffix is None or by_suffix.name not in writable:
        raise BadInput(
            f"the name {path} does not say which format to write. "
            f"Pass --format, one of: {listed(writable, 20)}."
        )
    return by_suffix


def recognise(container: Container) -> Format:
    for candidate in all_formats().values():
        kind = container.content if candidate.has_parts else container.kind
        if kind in candidate.kinds and (candidate.claims is None or candidate.claims(container)):
            return candidate
    name, named = container.name, format_by_suffix(container.location)
    if container.kind is Kind.FOLDER and container.content not in WAYS_OUT:
        raise BadInput(
            f"{name} holds no table set, checkpoint, shard files, parameters.npy or safetensors, "
            "and no parts of a table alone. For parts beside other files or in subdirectories, "
            "give a quoted glob."
        )
    if container.kind in (Kind.BINARY, Kind.TEXT) and named:
        raise BadInput(
            f"{name} does not start like a {named.name} file. Is it cut short or damaged?"
        )
    raise container.refusal(f"a table in one of these formats: {listed(sorted(all_formats()), 20)}")


def open_arrays(path: Location) -> Mapping[str, StoredArray]:
    """The arrays of a file, or of a directory with `parameters.npy`."""
    with open_container(path) as container:
        is_npy_folder = f"{PARAMETERS}{NPY_SUFFIX}" in container.names
        return npy_arrays(path) if is_npy_folder else container.arrays()
