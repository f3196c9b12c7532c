"""The files that a checkpoint is written to: beside a prefix, or in a directory of its own."""

from dataclasses import dataclass

from embtool.engine.source import Extras
from embtool.errors import BadInput, listed, log
from embtool.formats.checkpoints.tensorflow.prefixes import (
    data_path,
    files_by_prefix,
    index_path,
    split_number,
)
from embtool.formats.interface import Destination
from embtool.storage.interface import Key, Location
from embtool.storage.publishing import Output

_USUAL_PREFIX = "model.ckpt"


@dataclass(frozen=True)
class Staging:
    """Where to write the files. `folder` holds them, if they have one to themselves."""

    outputs: list[Output]
    index: Location
    data: list[Location]
    folder: Location | None = None


def claim(destination: Destination, extras: Extras | None, step: int) -> Staging:
    """DEST is a prefix, as it is to TensorFlow, unless it is plainly a directory."""
    path, hosts = destination.path, destination.layout.hosts
    if destination.is_folder or path.is_folder():
        output = destination.folder()
        prefix = output.staging / _name_in_folder(extras, step)
        data = [data_path(prefix, host, hosts) for host in range(hosts)]
        return Staging([output], index_path(prefix), data, prefix.parent)
    prefix = path.with_name(path.name.removesuffix(".index") or path.name)
    if prefix.exists():
        raise BadInput(f"{prefix} already exists, so it cannot be a checkpoint's prefix too.")
    # The index comes first: it is the first to go and the last to come, and vouches for the rest.
    paths = [index_path(prefix), *(data_path(prefix, host, hosts) for host in range(hosts))]
    stale = set(files_by_prefix(prefix.parent).get(prefix.name, ())).difference(paths)
    if stale:
        unused = listed(sorted(map(str, stale)), 2)
        log.warning(f"the new checkpoint does not use {unused}: delete by hand")
    outputs = list(map(destination.file, paths))
    index, *data = (output.staging for output in outputs)
    return Staging(outputs, index, data)


def _name_in_folder(extras: Extras | None, step: int) -> str:
    """The source's own name, whose number follows the step if it did so before."""
    if extras is None:
        return f"{_USUAL_PREFIX}-{step}"
    name = Key(extras.about["prefix"]).name
    stem, number = split_number(name)
    return f"{stem}-{step}" if extras.about["counter"] and number == extras.about["step"] else name
