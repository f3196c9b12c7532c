"""Flags that many commands share, gathered into the API's `Pick`, `Target` and `Run`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import typer

from embtool.cli.completion import COMPLETERS
from embtool.engine.run import Run
from embtool.errors import BadInput
from embtool.layout.target import Target
from embtool.ops.sources import Pick
from embtool.units import parse_size


def pairs(items: Sequence[str] | None, flag: str, last: bool = False) -> dict[str, str]:
    """Read repeated `KEY=VALUE` values. They split at the first `=`, or at the `last`."""
    found: dict[str, str] = {}
    for item in items or ():
        key, equals, value = item.rpartition("=") if last else item.partition("=")
        if not (key and equals):
            raise BadInput(f"{flag} takes NAME=VALUE, not {item!r}.")
        if key in found:
            raise BadInput(f"{flag} names {key!r} twice.")
        found[key] = value
    return found


@dataclass(frozen=True)
class Flag:
    """A flag that fills the field of the same name in one of the API's option classes."""

    name: str
    type: type
    metavar: str | None
    help: str
    convert: Callable[..., object] = lambda value: value

    def parameter(self, field: str, hidden: bool = False) -> inspect.Parameter:
        option = typer.Option(
            self.name,
            metavar=self.metavar,
            help=self.help,
            hidden=hidden,
            autocompletion=COMPLETERS.get(self.name),
        )
        is_switch = self.type is bool and "/" not in self.name  # A pair may also be left out.
        return inspect.Parameter(
            field,
            inspect.Parameter.KEYWORD_ONLY,
            default=False if is_switch else None,
            annotation=Annotated[self.type if is_switch else self.type | None, option],
        )


FLAGS: Mapping[str, Flag] = {
    "tables": Flag("--table", list[str], "NAME", "Pick a table (repeats)."),
    "table_ids": Flag("--table-id", list[int], "N", "Pick a table by its table_id (repeats)."),
    "rename": Flag(
        "--rename",
        list[str],
        "OLD=NEW",
        "Rename a picked table (repeats).",
        lambda items: pairs(items, "--rename"),
    ),
    "source_layout": Flag(
        "--source-layout",
        str,
        "LAYOUT",
        "div[:N], mod[:N] or a topology, if the source does not say.",
    ),
    "spec": Flag("--spec", str, "FILE", "A checkpoint's embedding spec, if it lies elsewhere."),
    "separator": Flag("--separator", str, "S", "What is between the cells of text, such as ::."),
    "header": Flag("--header/--no-header", bool, None, "Whether the first row names the columns."),
    "id_column": Flag("--id-column", str, "C", "The column of ids."),
    "key_column": Flag("--key-column", str, "C", "The column of keys."),
    "value_columns": Flag("--value-column", list[str], "C", "A column of values (repeats)."),
    "encoding": Flag("--encoding", str, "E", "The encoding of text (default utf-8)."),
    "encoding_errors": Flag("--encoding-errors", str, "HOW", "strict (default) or replace."),
    "repeated_keys": Flag("--repeated-keys", str, "HOW", "error (default), or first to keep that."),
    "topology": Flag("--topology", str, "T", "A slice: v5p-16, v6e-8, tpu7x-16, v5p:2x2x2, ..."),
    "shards": Flag("--shards", int, "N", "A shard count, instead of a topology."),
    "hosts": Flag("--hosts", int, "H", "Hosts that share those shards (default 1)."),
    "strategy": Flag("--strategy", str, "S", "div, mod or sparsecore."),
    "stack": Flag("--stack", str, "MODE", "keep (default), auto or none."),
    "batch_size": Flag("--batch-size", int, "N", "The global batch size."),
    "memory": Flag(
        "--memory", str, "SIZE", "Most memory for buffers (default 512MiB).", parse_size
    ),
    "dry_run": Flag("--dry-run", bool, None, "Check and plan, but write nothing."),
    "force": Flag("--force", bool, None, "Replace an output that exists."),
    "wait": Flag("--wait", float, "SECONDS", "Wait this long for another writer (default 600)."),
    "if_version": Flag("--if-version", int, "N", "Commit only on top of this version."),
    "once": Flag("--once", str, "KEY", "Do nothing if this key is already committed."),
}
CLUSTER_FLAGS: Mapping[str, Flag] = {
    "coordinator": Flag("--coordinator", str, "HOST:PORT", "Where process 0 listens."),
    "num_processes": Flag("--num-processes", int, "N", "How many processes share the work."),
    "process_id": Flag("--process-id", int, "I", "Which of them this is; 0 is the chief."),
    "cluster": Flag("--cluster", str, "HOW", "Instead of those three: tf-config or auto."),
    "cluster_timeout": Flag(
        "--cluster-timeout", float, "SECONDS", "Wait this long for a process (default 60)."
    ),
}
JSON_FLAG = Flag("--json", bool, None, "Print one JSON object.")


@dataclass(frozen=True)
class ClusterFlags:
    """The values of `CLUSTER_FLAGS`."""

    coordinator: str | None
    num_processes: int | None
    process_id: int | None
    cluster: str | None
    cluster_timeout: float | None

    @property
    def is_given(self) -> bool:
        return any(value is not None for value in vars(self).values())


class Flags:
    """Marks a command's parameter as made from these fields' flags.

    A keyword gives a field's help, where the usual one does not fit the command.
    """

    def __init__(self, *fields: str, **helps: str) -> None:
        self.fields = fields
        self._helps = helps

    def parameters(self) -> list[inspect.Parameter]:
        return [
            replace(FLAGS[field], help=self._helps.get(field, FLAGS[field].help)).parameter(field)
            for field in self.fields
        ]


_TABLES, _HINTS = ("tables", "table_ids"), ("source_layout", "spec")
_TEXT = ("encoding", "encoding_errors")
_RECORDS = (
    "separator",
    "header",
    "id_column",
    "key_column",
    "value_columns",
    *_TEXT,
    "repeated_keys",
)
_COMMIT = ("dry_run", "wait", "if_version", "once")
_ONE = {"tables": "The table, if there are several.", "table_ids": "The table, by its table_id."}
_NAMING = "Pick a table (repeats), or name a lone array."

PickTables = Annotated[Pick, Flags(*_TABLES)]
PickOneTable = Annotated[Pick, Flags(*_TABLES, **_ONE)]
PickForKeys = Annotated[Pick, Flags(*_TABLES, *_TEXT, "repeated_keys", **_ONE)]
PickForGradients = Annotated[
    Pick, Flags(*_TABLES, "separator", "header", "id_column", "key_column", "value_columns", *_TEXT)
]
PickFromSource = Annotated[Pick, Flags(*_TABLES, *_HINTS, *_RECORDS)]
PickOneFromSource = Annotated[Pick, Flags(*_TABLES, *_HINTS, *_RECORDS, **_ONE)]
PickAndRename = Annotated[Pick, Flags(*_TABLES, "rename", *_HINTS, *_RECORDS, tables=_NAMING)]
LayoutFlags = Annotated[
    Target, Flags("topology", "shards", "hosts", "strategy", "stack", "batch_size")
]
Reading = Annotated[Run, Flags("memory")]
Writing = Annotated[Run, Flags("memory", "dry_run", "force")]
Committing = Annotated[Run, Flags("memory", *_COMMIT)]
CommittingOrWriting = Annotated[Run, Flags("memory", "force", *_COMMIT)]

SetArgument = Annotated[str, typer.Argument(metavar="SET", help="A table set's directory.")]
SourceArgument = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A table set, checkpoint or file of arrays.")
]
OptimizerOption = Annotated[
    str | None, typer.Option(metavar="O", help="rmsprop, adagrad, adam, ...")
]
SettingsOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="K=V", help="A setting, such as lr=0.01 (repeats)."),
]
CarriedOption = Annotated[
    bool,
    typer.Option("--carried", help="Check the rest of a checkpoint too, such as dense weights."),
]
LimitsOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="FDO limits from fdo scan --json, or - for stdin."),
]
