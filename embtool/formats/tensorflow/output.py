"""The files that a checkpoint is written to: beside a prefix, or in a directory of its own."""

from dataclasses import dataclass
from pathlib import Path

from embtool.core.errors import BadInput, listed, log
from embtool.engine.source import Extras
from embtool.formats.interface import Destination
from embtool.formats.tensorflow.prefixes import data_path, files_by_prefix, index_path, split_number

_USUAL_PREFIX = "model.ckpt"


@dataclass(frozen=True)
class Staging:
    """Where to write the files. `folder` is yet to be made, if they have one."""

    index: Path
    data: list[Path]
    folder: Path | None = None


def claim(destination: Destination, extras: Extras | None, step: int) -> Staging:
    """DEST is a prefix, as it is to TensorFlow, unless it is plainly a directory."""
    path, hosts = destination.path, destination.layout.hosts
    if destination.is_folder or path.is_dir():
        prefix = destination.output().staging / _name_in_folder(extras, step)
        data = [data_path(prefix, host, hosts) for host in range(hosts)]
        return Staging(index_path(prefix), data, prefix.parent)
    prefix = path.with_name(path.name.removesuffix(".index") or path.name)
    if prefix.exists():
        raise BadInput(f"{prefix} already exists, so it cannot be a checkpoint's prefix too.")
    # The index comes first: it is the first to go and the last to come, and vouches for the rest.
    paths = [index_path(prefix), *(data_path(prefix, host, hosts) for host in range(hosts))]
    stale = set(files_by_prefix(prefix.parent).get(prefix.name, ())).difference(paths)
    if stale and destination.force:
        log.warning(f"the new checkpoint does not use {listed(sorted(stale), 2)}: delete by hand")
    index, *data = (destination.output(file).staging for file in paths)
    return Staging(index, data)


def _name_in_folder(extras: Extras | None, step: int) -> str:
    """The source's own name, whose number follows the step if it did so before."""
    if extras is None:
        return f"{_USUAL_PREFIX}-{step}"
    name = Path(extras.about["prefix"]).name
    stem, number = split_number(name)
    return f"{stem}-{step}" if extras.about["counter"] and number == extras.about["step"] else name
