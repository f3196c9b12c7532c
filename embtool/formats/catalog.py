"""Finding a format by name, by suffix or by content."""

import functools
import importlib
from collections.abc import Mapping

from embtool.containers.arrays import StoredArray
from embtool.containers.detect import Container, open_container
from embtool.containers.kinds import WAYS_OUT, Kind
from embtool.errors import BadInput, listed, unknown
from embtool.formats.interface import Format
from embtool.storage.interface import Location

_MODULES = (
    *(f"arrays.{name}" for name in ("h5", "increment", "npy", "npz", "safetensors")),
    *(f"checkpoints.{name}" for name in ("keras", "orbax", "tensorflow")),
    *(f"records.{name}" for name in ("csv", "glove", "parquet", "tsv", "word2vec")),
    *(f"records.{name}" for name in ("arrow", "json_lines", "word2vec_binary")),
    *(f"shards.{name}" for name in ("per_shard", "shard_files")),
)


@functools.cache
def all_formats() -> dict[str, Format]:
    found = [importlib.import_module(f"embtool.formats.{name}").FORMAT for name in _MODULES]
    return {item.name: item for item in sorted(found, key=lambda item: -item.specificity)}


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
        raise BadInput(f"{name} holds no table set, checkpoint, shard files or parameters.npy.")
    if container.kind in (Kind.BINARY, Kind.TEXT) and named:
        raise BadInput(
            f"{name} does not start like a {named.name} file. Is it cut short or damaged?"
        )
    raise container.refusal(f"a table in one of these formats: {listed(sorted(all_formats()), 20)}")


def open_arrays(path: Location) -> Mapping[str, StoredArray]:
    with open_container(path) as container:
        found = recognise(container)
        if found.arrays is None:
            raise BadInput(f"{path} is {found.name}, but a file of plain arrays is needed here.")
        return found.arrays(container.file())
