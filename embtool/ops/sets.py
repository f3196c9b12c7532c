"""Naming a SET that is to be changed."""

from embtool.errors import BadInput
from embtool.ops.sources import split_version
from embtool.storage.inputs import PathLike
from embtool.tableset import TableSet


def set_to_change(name: PathLike) -> TableSet:
    """Return the set that the user names, which need not exist yet."""
    root, version = split_version(name)
    if version is not None:
        raise BadInput(f"{name} is an old version, which cannot be changed. Name the set: {root}.")
    if (found := TableSet(root)).exists():
        return found
    from embtool.formats.catalog import format_by_suffix  # Slow to import, and seldom needed.

    if format_by_suffix(root) or root.is_standard_stream:
        raise BadInput(
            f"{root} is named like a data file, but a table set is a directory. "
            "The set comes first, as in: embtool load ads.emb weights.npy"
        )
    return found
