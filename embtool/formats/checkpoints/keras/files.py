"""What a Keras file holds: its arrays, its layers' names, and perhaps the model's config."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from embtool.containers import hdf5, zips
from embtool.containers.arrays import StoredArray, lazy_array
from embtool.containers.hdf5_arrays import stored_arrays
from embtool.errors import BrokenSource
from embtool.formats.checkpoints.spec_file import read_json
from embtool.storage.interface import Blob, Location
from embtool.tables.bounds import MAX_HEADER_BYTES

WEIGHTS = "model.weights.h5"
_CONFIG = "config.json"


@dataclass(frozen=True)
class Model:
    """`names` has a layer's name for each group that records one."""

    path: Location
    arrays: Mapping[str, StoredArray]
    names: Mapping[str, str]
    config: object = None


def open_model(path: Location) -> Model:
    if path.is_folder():
        config = read_json(path / _CONFIG) if (path / _CONFIG).is_file() else None
        return replace(open_model(path / WEIGHTS), path=path, config=config)
    whole = path.open()
    if not whole.read(0, 4).startswith(zips.MAGICS):
        return _weights(path, whole)
    members = zips.ZipMembers(path)
    with zips.open_zip(path) as archive:
        member, config = archive.getinfo(WEIGHTS), _config(members, archive, path)
    model = _weights(path, members.peek(member))
    arrays = {key: _checked(array, members, member) for key, array in model.arrays.items()}
    return Model(path, arrays, model.names, config)


def _weights(path: Location, extent: Blob) -> Model:
    with hdf5.open_hdf5(extent, path) as file:
        members = hdf5.members(file, path)
        groups = (key for key in members if key.rpartition("/")[2] == "vars")
        names = {key: name for key in groups if (name := hdf5.text_attribute(members[key], "name"))}
        return Model(path, stored_arrays(path, members, extent), names)


def _config(members: zips.ZipMembers, archive: zipfile.ZipFile, path: Location) -> object:
    if _CONFIG not in archive.namelist():
        return None
    with members.open(archive, archive.getinfo(_CONFIG)) as stream:
        text = stream.read(MAX_HEADER_BYTES)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise BrokenSource(f"{path} is damaged: its {_CONFIG} cannot be read as JSON.") from None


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
