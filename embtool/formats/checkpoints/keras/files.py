"""What a Keras file holds: its arrays, its layers' names, and perhaps the model's config."""

import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import BinaryIO, cast

from embtool.containers import hdf5, zips
from embtool.containers.arrays import StoredArray, lazy_array
from embtool.containers.detect import Container
from embtool.containers.hdf5_arrays import stored_arrays
from embtool.containers.kinds import Kind
from embtool.containers.text import parse_json, read_json, whole_text
from embtool.storage.inputs import Input
from embtool.storage.interface import Blob, Location

WEIGHTS = "model.weights.h5"
_CONFIG = "config.json"


@dataclass(frozen=True)
class Model:
    """`names` has a layer's name for each group that records one."""

    path: Location
    arrays: Mapping[str, StoredArray]
    names: Mapping[str, str]
    config: object = None


def open_model(container: Container) -> Model:
    path = container.file()
    if container.kind is Kind.HDF5:
        return _weights(path, path.open())
    if container.kind is Kind.FOLDER:
        config = read_json(path / _CONFIG) if _CONFIG in container.names else None
        return replace(_weights(path / WEIGHTS, (path / WEIGHTS).open()), path=path, config=config)
    members, config = zips.ZipMembers(path), None
    with zips.open_zip(path) as archive:
        member = archive.getinfo(WEIGHTS)
        if _CONFIG in container.members:
            with members.open(archive, archive.getinfo(_CONFIG)) as stream:
                text = Input(cast(BinaryIO, stream), f"{path}: {_CONFIG}")
                config = parse_json(whole_text(text), text.name)
    model = _weights(path, members.peek(member))
    arrays = {key: _checked(array, members, member) for key, array in model.arrays.items()}
    return Model(path, arrays, model.names, config)


def _weights(path: Location, extent: Blob) -> Model:
    with hdf5.open_hdf5(extent, path) as file:
        members = hdf5.members(file, path)
        groups = (key for key in members if key.rpartition("/")[2] == "vars")
        names = {key: name for key in groups if (name := hdf5.text_attribute(members[key], "name"))}
        return Model(path, stored_arrays(path, members, extent), names)


def _checked(array: StoredArray, members: zips.ZipMembers, member: zipfile.ZipInfo) -> StoredArray:
    """The archive's CRC covers all the weights, so it is checked only once rows are wanted."""

    def check() -> StoredArray:
        members.locate(member)
        return array

    return lazy_array(array.shape, array.dtype, check)


def objects_in(config: object) -> Iterator[dict[str, object]]:
    """Every JSON object in a config, at any depth."""
    waiting = [config]
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict):
            yield item
            waiting += item.values()
        elif isinstance(item, list):
            waiting += item
