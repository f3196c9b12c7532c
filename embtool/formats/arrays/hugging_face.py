"""A Hugging Face model: one `.safetensors` file, or shards that each hold some of its tensors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from embtool.containers.arrays import StoredArray
from embtool.containers.detect import Container, open_container
from embtool.containers.kinds import Kind
from embtool.containers.safetensors import open_safetensors
from embtool.containers.text import parse_json, whole_text
from embtool.errors import BadInput, BrokenSource, listed
from embtool.formats.metadata import check_path
from embtool.storage.location import Location

_SUFFIX, _INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
_USUAL_NAMES = (f"model{_SUFFIX}", f"model{_INDEX_SUFFIX}")
_SHARD = re.compile(r"(.+)-([0-9]{5,6})-of-([0-9]{5,6})\.safetensors")


@dataclass(frozen=True)
class Model:
    """The tensors and the metadata of all its files. `homes` has each tensor's file."""

    paths: tuple[Location, ...]
    arrays: Mapping[str, StoredArray]
    metadata: Mapping[str, str]
    homes: Mapping[str, Location]


def is_model(container: Container) -> bool:
    """Whether a directory, a pattern of names or a JSON file stands for a model."""
    if container.kind is Kind.JSON:
        return b'"weight_map"' in container.head
    return any(part.name.endswith((_SUFFIX, _INDEX_SUFFIX)) for part in container.parts)


def model_of(path: Location) -> str | None:
    """The model of which this file is a shard. Other programs number their files alike."""
    if match := _SHARD.fullmatch(path.name):
        index = path.with_name(match[1] + _INDEX_SUFFIX)
        if "model" in match[1] or index.exists():
            return f"{index} of {match[3]}"
    return None


def open_model(container: Container) -> Model:
    if container.kind is Kind.JSON:
        return _open_index(container)
    files = _files_of_one_model(container)
    with open_container(files[0]) as first:
        model = _open_index(first) if first.kind is Kind.JSON else open_shards(files)
    if container.kind is Kind.FOLDER:
        return replace(model, paths=(container.location, *model.paths))
    return model


def _files_of_one_model(container: Container) -> list[Location]:
    """Its index, its one file, or else all of its shards."""
    parts = [part for part in container.parts if part.name.endswith((_SUFFIX, _INDEX_SUFFIX))]
    whole = [part for part in parts if not _SHARD.fullmatch(part.name)]
    if container.kind is Kind.FOLDER:
        whole = [part for part in whole if part.name in _USUAL_NAMES] or whole
    matches = list(filter(None, (_SHARD.fullmatch(part.name) for part in parts)))
    families = {(match[1], int(match[3])) for match in matches}
    if any(part.name.endswith(_INDEX_SUFFIX) for part in whole):
        families.clear()  # The index says which shards count.
    if len(whole) + len(families) > 1:
        names = listed(part.name for part in (parts if families else whole))
        raise BadInput(f"{container.name} holds several models. Name the file of one: {names}.")
    if whole:
        return whole
    count, numbers = int(matches[0][3]), {int(match[2]) for match in matches}
    if len(numbers) < count:
        raise BrokenSource(
            f"{container.name} has only {len(numbers)} of {count} shards: "
            f"{listed(part.name for part in parts)}. Was it copied or downloaded completely?"
        )
    return parts


def _open_index(index: Container) -> Model:
    document = parse_json(whole_text(index.stream), index.name)
    files = document.get("weight_map") if isinstance(document, dict) else None
    if not files or not isinstance(files, dict):
        raise BrokenSource(f'{index.name} has no "weight_map" from tensors to their files.')
    homes = {}
    for key, name in files.items():
        if not isinstance(name, str):
            raise BrokenSource(f"{index.name}: the file of {key!r} is not given as a name.")
        check_path(name, index.name)
        homes[key] = index.location.parent / name  # Not resolved, since a cache links its files.
    model = open_shards(list(dict.fromkeys(homes.values())))
    for key in (*homes, *model.homes):
        if homes.get(key) != model.homes.get(key):
            raise BrokenSource(
                f"{index.name} does not agree with its shards: it has {key!r} in "
                f"{homes.get(key, 'none of them')}, but that lies in "
                f"{model.homes.get(key, 'none of them')}. Are they from different saves?"
            )
    return replace(model, paths=(index.location, *model.paths))


def open_shards(paths: Sequence[Location]) -> Model:
    arrays: dict[str, StoredArray] = {}
    metadata: dict[str, str] = {}
    homes: dict[str, Location] = {}
    for path in paths:
        with open_container(path) as shard:
            if shard.kind is Kind.NOTHING:
                raise BrokenSource(f"{path} is missing. Was the model downloaded completely?")
            if shard.kind is not Kind.SAFETENSORS:
                raise shard.refusal("a safetensors file")
            tensors, own = open_safetensors(shard.file())
        if twice := [key for key in tensors if key in homes]:
            raise BrokenSource(
                f"{homes[twice[0]]} and {path} both hold {twice[0]!r}, so they are not the "
                "shards of one model. Read one at a time."
            )
        arrays |= tensors
        metadata |= own
        homes |= dict.fromkeys(tensors, path)
    return Model(tuple(paths), arrays, metadata, homes)
