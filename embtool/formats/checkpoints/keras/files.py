"""What a saved Keras model holds: its arrays, its layers' names, and any config and assets."""

import functools
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, Literal, cast

from embtool.containers import hdf5, zips
from embtool.containers.arrays import StoredArray
from embtool.containers.detect import Container
from embtool.containers.hdf5_arrays import stored_arrays
from embtool.containers.kinds import Kind
from embtool.containers.text import parse_json, read_json, whole_text
from embtool.errors import BadInput, BrokenSource, listed
from embtool.formats.byte_rows import file_reader
from embtool.formats.metadata import Malformed, check_path, parsing
from embtool.rows.readers import LazyRows, RowReader
from embtool.storage.blobs import Blob
from embtool.storage.inputs import Input
from embtool.storage.location import Location
from embtool.tables.table import BYTE

WEIGHTS = "model.weights.h5"
CONFIG = "config.json"
INDEX_SUFFIX = ".weights.json"
LEGACY_ATTRIBUTES = ("layer_names", "layer_names0", "keras_version", "model_config")
_BESIDE_WEIGHTS = ("metadata.json", CONFIG, "assets")
_SHARD = re.compile(r"(.*)_([0-9]{5})\.weights\.h5", re.DOTALL)
_VARIABLE = re.compile(r"((?:.*/)?vars)/([0-9]{1,9})", re.DOTALL)

Form = Literal["archive", "folder", "weights", "sharded"]


@dataclass(frozen=True)
class Model:
    """A saved model. A layer's variables are the arrays `0`, `1` and so on of a group `vars`.

    paths: all that it is read from.
    form: None if it cannot be written back, as Keras 2's files and a lone shard cannot.
    attributes: the text attributes of each group and array. The root is `/`.
    shards: for sharded weights, the number of the file that holds each array.
    others: the bytes of its other files, by their names.
    split: for a lone shard, the groups that may have further variables in other shards.
    """

    path: Location
    paths: tuple[Location, ...]
    form: Form | None
    arrays: Mapping[str, StoredArray]
    attributes: Mapping[str, Mapping[str, str]]
    config: object = None
    shards: Mapping[str, int] = field(default_factory=dict)
    others: Mapping[str, RowReader] = field(default_factory=dict)
    split: frozenset[str] = frozenset()

    @functools.cached_property
    def layers(self) -> dict[str, list[str]]:
        """The keys of each layer's variables, in order, by their group."""
        layers: dict[str, list[str]] = {}
        matches = filter(None, map(_VARIABLE.fullmatch, self.arrays))
        for match in sorted(matches, key=lambda match: (match[1], int(match[2]))):
            layers.setdefault(match[1], []).append(match[0])
        return layers

    def name_of(self, group: str) -> str | None:
        """The name of the layer whose variables a group holds, if it was saved."""
        return self.attributes.get(group, {}).get("name")


def group_of(key: str) -> str:
    return key.rpartition("/")[0]


def index_names(names: Sequence[str]) -> list[str]:
    return [name for name in names if name.endswith(INDEX_SUFFIX)]


def open_model(container: Container) -> Model:
    if container.kind is Kind.KERAS_SHARDED:
        return _sharded(container.location)
    path = container.file()
    if container.kind is Kind.FOLDER:
        return _folder(path, container.names)
    model = _archive(path) if container.kind is Kind.ZIP else _weights(path, path.open())
    model = replace(model, paths=(container.location,))
    if container.kind is Kind.HDF5 and (shard := _SHARD.fullmatch(container.location.name)):
        return _lone_shard(
            model, container.location.with_name(shard[1] + INDEX_SUFFIX), int(shard[2])
        )
    return model


def _weights(path: Location, extent: Blob) -> Model:
    with hdf5.open_hdf5(extent, path) as file:
        members = hdf5.members(file, path)
        arrays = stored_arrays(path, members, extent)
        attributes, is_plain = {}, not any(name in file.attrs for name in LEGACY_ATTRIBUTES)
        for key, item in {"/": file, **members}.items():
            texts = {name: hdf5.text_attribute(item, name) for name in item.attrs}
            attributes[key] = {name: text for name, text in texts.items() if text is not None}
            is_plain = is_plain and len(attributes[key]) == len(texts)
    is_plain = is_plain and not any(array.dtype.hasobject for array in arrays.values())
    return Model(path, (path,), "weights" if is_plain else None, arrays, attributes)


def _folder(path: Location, names: Sequence[str]) -> Model:
    if WEIGHTS not in names:
        index, *others = index_names(names)
        if others:
            raise BadInput(f"{path} holds several models. Name one: {listed([index, *others])}.")
        return _sharded(path / index)
    model = _weights(path / WEIGHTS, (path / WEIGHTS).open())
    files = (item for name in _BESIDE_WEIGHTS if name in names for item, _ in (path / name).walk())
    return replace(
        model,
        path=path,
        paths=(path,),
        form=model.form and "folder",
        config=read_json(path / CONFIG) if CONFIG in names else None,
        others={str(item.key.relative_to(path.key)): file_reader(item.open()) for item in files},
    )


def _archive(path: Location) -> Model:
    members, config = zips.ZipMembers(path), None
    with zips.open_zip(path) as archive:
        held = {item.filename: item for item in archive.infolist() if not item.is_dir()}
        if CONFIG in held:
            with members.open(archive, held[CONFIG]) as stream:
                text = Input(cast(BinaryIO, stream), f"{path}: {CONFIG}")
                config = parse_json(whole_text(text), text.name)
    weights = held.pop(WEIGHTS)
    model = _weights(path, members.peek(weights))
    return replace(
        model,
        form=model.form and "archive",
        arrays={key: _checked(array, members, weights) for key, array in model.arrays.items()},
        config=config,
        others={name: _member_bytes(members, member) for name, member in held.items()},
    )


def _checked(array: StoredArray, members: zips.ZipMembers, member: zipfile.ZipInfo) -> StoredArray:
    """The archive's CRC covers all the weights, so it is checked only once rows are wanted."""

    def rows(lead: int) -> RowReader:
        unchecked = array.rows(lead)

        def check() -> RowReader:
            members.locate(member)
            return unchecked

        reader = LazyRows(unchecked.rows, unchecked.row_type, check)
        reader.stored_like(unchecked)
        return reader

    return replace(array, rows=rows)


def _member_bytes(members: zips.ZipMembers, member: zipfile.ZipInfo) -> RowReader:
    return LazyRows(member.file_size, BYTE, lambda: file_reader(members.locate(member)))


def _weight_map(index: Location) -> dict[str, list[str]]:
    """The names of the shards that hold each group's variables."""
    record: Any = read_json(index)
    with parsing(index):
        groups = {
            group.removeprefix("/"): [names] if isinstance(names, str) else list(names)
            for group, names in record["weight_map"].items()
        }
        for name in (name for names in groups.values() for name in names):
            check_path(name, index)
            if "/" in name:
                raise Malformed(f"its shard {name!r} is not beside it")
    return groups


def _sharded(index: Location) -> Model:
    groups = _weight_map(index)
    names = sorted({name for some in groups.values() for name in some})
    paths = [index.with_name(name) for name in names]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise BrokenSource(f"{index} lacks {listed(missing)}. Was it copied completely?")
    parts = [_weights(path, path.open()) for path in paths]
    arrays: dict[str, StoredArray] = {}
    shards: dict[str, int] = {}
    attributes: dict[str, Mapping[str, str]] = {}
    for number, (name, part) in enumerate(zip(names, parts, strict=True)):
        expected = {group for group, some in groups.items() if name in some}
        if set(map(group_of, part.arrays)) != expected or arrays.keys() & part.arrays.keys():
            raise BrokenSource(
                f"{part.path} does not hold the variables that {index} lists for it. "
                "Are they from the same save?"
            )
        arrays |= part.arrays
        shards |= dict.fromkeys(part.arrays, number)
        attributes |= {key: attributes.get(key) or own for key, own in part.attributes.items()}
    form: Form | None = "sharded" if all(part.form for part in parts) else None
    return Model(index, (index, *paths), form, arrays, attributes, shards=shards)


def _lone_shard(model: Model, index: Location, number: int) -> Model:
    """A file that is named like a shard. Without its index, any of its layers may be split."""
    if number and "vars" in model.attributes:
        return model  # Only a first shard has the model's own group, so the number is an epoch.
    if index.is_file():
        groups = _weight_map(index)
        if any(model.path.name in names for names in groups.values()):
            split = frozenset(group for group, names in groups.items() if names[1:])
            return replace(model, form=None, split=split)
    return replace(model, form=None, split=frozenset(model.layers))
