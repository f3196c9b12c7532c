"""Naming a SET that is to be changed."""

from pathlib import Path

from embtool.core.errors import BadInput
from embtool.ops.sources import PathLike, split_version
from embtool.storage.outputs import STANDARD_STREAM, check_local
from embtool.tableset import versions


def set_root(name: PathLike) -> Path:
    """The set's directory, which need not exist yet."""
    root, version = split_version(name)
    if version is not None:
        raise BadInput(f"{name} is an old version, which cannot be changed. Name the set: {root}.")
    if not versions.is_set(root):
        from embtool.formats.catalog import format_by_suffix

        check_local(root)
        if format_by_suffix(root) or str(root) == STANDARD_STREAM:
            raise BadInput(
                f"{root} is named like a data file, but a table set is a directory. "
                "The set comes first, as in: embtool load ads.emb weights.npy"
            )
    return root
