"""The values that the shell offers after a flag. Typer keeps those that match what is typed."""

import shlex
from collections.abc import Callable, Mapping

import typer

from embtool.errors import EmbtoolError
from embtool.layout.layout import STRATEGIES
from embtool.layout.target import STACK_MODES
from embtool.layout.topology import GENERATIONS
from embtool.ops.sources import split_version
from embtool.storage.inputs import locate
from embtool.tableset import TableSet


def _topologies() -> list[str]:
    return [item.name for generation in GENERATIONS.values() for item in generation.usual_slices()]


def _formats(ctx: typer.Context) -> list[str]:
    if ctx.parent and ctx.parent.info_name == "fdo":
        return ["npz", "csv"]
    from embtool.formats.catalog import writable_formats

    return list(writable_formats())


def _tables(ctx: typer.Context) -> list[str]:
    """The tables of the sets on the command line. The shell inserts a name without quoting it."""
    # While a flag lacks its value, Typer leaves the arguments unparsed in `ctx.args`.
    words = [word for word in (*ctx.params.values(), *ctx.args) if isinstance(word, str)]
    names = dict.fromkeys(name for word in words for name in _tables_of_set(word))
    return [name for name in names if shlex.quote(name) == name]


def _tables_of_set(word: str) -> list[str]:
    """Only a local set is opened, since a bucket or a file of rows can take minutes to answer."""
    try:
        if locate(word).store.is_remote:
            return []
        root, version = split_version(word)
        snapshot = TableSet(root).find(version)
        return list(snapshot.specs) if snapshot else []
    except (EmbtoolError, OSError):  # The command itself will say what is wrong.
        return []


COMPLETERS: Mapping[str, Callable[..., list[str]]] = {
    "--topology": _topologies,
    "--format": _formats,
    "--table": _tables,
    "--strategy": lambda: list(STRATEGIES),
    "--stack": lambda: list(STACK_MODES),
}
