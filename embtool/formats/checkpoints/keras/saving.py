"""Saving a model's arrays and files in one of Keras's forms, each file front to back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from embtool.containers import hdf5
from embtool.engine.group import Group
from embtool.engine.sink import Sink
from embtool.engine.source import Source
from embtool.errors import BadInput, listed, log
from embtool.formats.arrays.streams import StreamSink, ZipSink
from embtool.formats.byte_rows import bytes_reader, json_reader
from embtool.formats.checkpoints.keras.files import CONFIG, INDEX_SUFFIX, WEIGHTS, Form, group_of
from embtool.formats.checkpoints.keras.origin import FORMAT_NAME, Origin
from embtool.formats.interface import Destination
from embtool.formats.metadata import check_path
from embtool.rows.readers import RowReader
from embtool.storage.location import Location
from embtool.storage.publishing import Output

if TYPE_CHECKING:
    import h5py

ARCHIVE_SUFFIX = ".keras"
_WEIGHTS_SUFFIX = ".weights.h5"
_FORMS: Mapping[str, Form] = {ARCHIVE_SUFFIX: "archive", ".h5": "weights", ".json": "sharded"}

_Attributes = Mapping[str, Mapping[str, str]]
_Files = Mapping[str, Sequence[RowReader]]  # Each file is the bytes of its readers, in turn.


@dataclass(frozen=True)
class Array:
    """An array to save. `values` has its bytes, in rows of any kind."""

    shape: tuple[int, ...]
    dtype: np.dtype
    values: RowReader
    shard: int


def _named_form(path: Location) -> Form | None:
    return _FORMS.get(path.key.suffix.lower())


def is_keras_output(source: Source, path: Location) -> bool:
    """Whether the name is one of Keras's, or can name a directory for a model of several files."""
    extras = source.extras_of(FORMAT_NAME)
    if extras is None:
        return False
    is_folder = extras.about["form"] in ("folder", "sharded")
    return _named_form(path) is not None or (is_folder and path.key.suffix != ".emb")


def save(
    arrays: Mapping[str, Array],
    attributes: _Attributes,
    others: Mapping[str, RowReader],
    origin: Origin,
    destination: Destination,
) -> Sink:
    """Save in the form that the destination's suffix names, or else in the model's own."""
    path, named = destination.path, _named_form(destination.path)
    form = named or origin.form
    if destination.is_folder and form == "archive":
        form = "folder"
    if form in ("archive", "folder"):
        if named == "archive" and CONFIG not in others:
            raise BadInput(
                f"{path} needs the model's config, but {origin.name} held only its weights. "
                f"End the name in {_WEIGHTS_SUFFIX}."
            )
        files = {name: [reader] for name, reader in others.items()}
        files[WEIGHTS] = _hdf5_file(arrays, attributes)
        if form == "archive":
            return _ArchiveSink(destination.file(), files)
        return _folder_sink(destination, files, CONFIG if CONFIG in files else WEIGHTS)
    if others:
        log.warning(f"{path} holds only weights: left out {listed(others)}")
    suffix = _WEIGHTS_SUFFIX if form == "weights" else INDEX_SUFFIX
    if form == "sharded" and not named:
        files = _sharded_files(arrays, attributes, origin.name)
        return _folder_sink(destination, files, origin.name)
    if not path.name.endswith(suffix):
        raise BadInput(f"Keras loads such weights only if their name ends in {suffix}: {path}.")
    if form == "weights":
        files = {path.name: _hdf5_file(arrays, attributes)}
    else:
        files = _sharded_files(arrays, attributes, path.name)
    beside = [destination.file(path.with_name(name)) for name in files if name != path.name]
    outputs = [destination.file(), *beside]
    places = dict(zip(files, (output.staging for output in outputs), strict=True))
    return _FilesSink(outputs, files, places)


def _folder_sink(destination: Destination, files: _Files, mark: str) -> Sink:
    output = destination.folder()
    output.marks = [output.staging / mark]
    for name in files:
        check_path(name, destination.path)
    return _FilesSink([output], files, {name: output.staging / name for name in files})


def _sharded_files(
    arrays: Mapping[str, Array], attributes: _Attributes, index: str
) -> dict[str, list[RowReader]]:
    """The index, and then the shards under the names that Keras would give them."""
    stem = index.removesuffix(".json").replace(".weights", "")
    shards: dict[int, dict[str, Array]] = {}
    for key, array in sorted(arrays.items(), key=lambda item: item[1].shard):
        shards.setdefault(array.shard, {})[key] = array
    files: dict[str, list[RowReader]] = {}
    weight_map: dict[str, list[str]] = {}
    holders = {*arrays, *map(group_of, arrays)}
    for number, own in enumerate(shards.values()):
        name, groups = f"{stem}_{number:05d}{_WEIGHTS_SUFFIX}", set(map(group_of, own))
        wanted = {*own, *groups, *(attributes.keys() - holders if number == 0 else ())}
        files[name] = _hdf5_file(own, {key: attributes[key] for key in attributes if key in wanted})
        for group in sorted(groups):
            weight_map.setdefault(f"/{group}", []).append(name)
    size = sum(_size(array.values) for array in arrays.values())
    record = {
        "metadata": {"total_size": size},
        "weight_map": {
            group: names[0] if len(names) == 1 else names for group, names in weight_map.items()
        },
    }
    return {index: [json_reader(record)], **files}


def _hdf5_file(arrays: Mapping[str, Array], attributes: _Attributes) -> list[RowReader]:
    """HDF5's own bytes, with each array's values in their place between them."""
    parts: list[tuple[int, RowReader]] = []

    def fill(file: "h5py.File") -> None:
        for key, array in arrays.items():
            parts.append((_reserve(file, key, array, attributes.get(key, {})), array.values))
        for key, own in attributes.items():
            if key not in arrays:
                file.require_group(key).attrs.update(own)

    skeleton = hdf5.build_skeleton(fill)
    between = skeleton.around((offset, _size(reader)) for offset, reader in parts)
    parts += ((offset, bytes_reader(data)) for offset, data in between)
    return [reader for _, reader in sorted(parts, key=lambda part: part[0]) if _size(reader)]


def _reserve(file: "h5py.File", key: str, array: Array, attributes: Mapping[str, str]) -> int:
    dtype, own = array.dtype, {name: text for name, text in attributes.items() if name != "dtype"}
    if dtype.name == "bfloat16":  # Keras reads it only as opaque bytes, not as embtool's uint16.
        dtype, own["dtype"] = np.dtype("V2"), "bfloat16"
    if array.shape:
        offset = hdf5.reserve(file, key, array.shape, dtype)
    else:  # h5py gives a scalar its place only once it is written.
        offset = file.create_dataset(key, data=np.zeros((), dtype)).id.get_offset()
    file[key].attrs.update(own)
    return offset


def _size(reader: RowReader) -> int:
    return reader.rows * reader.row_type.nbytes


def _in_turn(files: _Files) -> tuple[dict[str, RowReader], dict[str, str]]:
    """All readers under keys of their own, and the file that starts at each first key."""
    readers: dict[str, RowReader] = {}
    starts = {}
    for name, own in files.items():
        starts[str(len(readers))] = name
        readers |= {str(number): reader for number, reader in enumerate(own, len(readers))}
    return readers, starts


class _ArchiveSink(ZipSink):
    def __init__(self, output: Output, files: _Files) -> None:
        readers, self._starts = _in_turn(files)
        super().__init__(output, readers)

    def start_array(self, key: str) -> BinaryIO:
        return self.start_member(self._starts[key]) if key in self._starts else self.member


class _FilesSink(StreamSink):
    def __init__(
        self, outputs: Sequence[Output], files: _Files, places: Mapping[str, Location]
    ) -> None:
        readers, self._starts = _in_turn(files)
        super().__init__(outputs[0], readers)
        self.outputs, self.files, self._places = list(outputs), len(files), places

    def begin(self, group: Group) -> None:
        """Each file is made when its turn comes."""

    def start_array(self, key: str) -> BinaryIO:
        if key in self._starts:
            self.stream = self._places[self._starts[key]].create().writer()
        return self.stream
