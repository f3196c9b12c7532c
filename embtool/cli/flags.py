"""Flags that many commands share, gathered into the API's `Pick`, `Target` and `Run`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from embtool.cli.declarations import usage
from embtool.engine.run import Run
from embtool.errors import BadInput
from embtool.layout.target import Target
from embtool.ops.sources import Pick
from embtool.units import parse_size


def pairs(items: Sequence[str] | None, flag: str) -> dict[str, str]:
    """Read repeated `KEY=VALUE` values. They split at the first `=`."""
    found: dict[str, str] = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        if not (key and equals):
            raise BadInput(f"{flag} takes NAME=VALUE, not {item!r}.")
        if key in found:
            raise BadInput(f"{flag} names {key!r} twice.")
        found[key] = value
    return found


@dataclass(frozen=True)
class Flag:
    """A flag that fills the field of the same name in one of the API's option classes."""

    spelling: str
    type: type
    help: str
    convert: Callable[..., object] = lambda value: value

    def parameter(self, field: str, hidden: bool = False) -> inspect.Parameter:
        option = usage(self.spelling, self.help, hidden=hidden)
        is_switch = self.type is bool and "/" not in self.spelling  # A pair may also be left out.
        return inspect.Parameter(
            field,
            inspect.Parameter.KEYWORD_ONLY,
            default=False if is_switch else None,
            annotation=Annotated[self.type if is_switch else self.type | None, option],
        )


FLAGS: Mapping[str, Flag] = {
    "tables": Flag("--table NAME", list[str], "Pick a table (repeats)."),
    "table_ids": Flag("--table-id N", list[int], "Pick a table by its table_id (repeats)."),
    "rename": Flag(
        "--rename OLD=NEW",
        list[str],
        "Rename a picked table (repeats).",
        lambda items: pairs(items, "--rename"),
    ),
    "source_layout": Flag(
        "--source-layout LAYOUT",
        str,
        "div[:N], mod[:N] or a topology, if the source does not say.",
    ),
    "spec": Flag("--spec FILE", str, "A checkpoint's embedding spec, if it lies elsewhere."),
    "separator": Flag("--separator S", str, "What is between the cells of text, such as ::."),
    "header": Flag("--header/--no-header", bool, "Whether the first row names the columns."),
    "id_column": Flag("--id-column C", str, "The column of ids."),
    "key_column": Flag("--key-column C", str, "The column of keys."),
    "value_columns": Flag("--value-column C", list[str], "A column of values (repeats)."),
    "encoding": Flag("--encoding E", str, "The encoding of text (default utf-8)."),
    "encoding_errors": Flag("--encoding-errors HOW", str, "strict (default) or replace."),
    "repeated_keys": Flag("--repeated-keys HOW", str, "error (default), or first to keep that."),
    "topology": Flag("--topology T", str, "A slice, such as v5p-16, v6e-8 or v5p:2x2x2."),
    "shards": Flag("--shards N", int, "A shard count, instead of a topology."),
    "hosts": Flag("--hosts H", int, "Hosts that share those shards (default 1)."),
    "strategy": Flag("--strategy S", str, "div, mod or sparsecore."),
    "stack": Flag("--stack MODE", str, "keep (default), auto or none."),
    "batch_size": Flag("--batch-size N", int, "The global batch size."),
    "memory": Flag("--memory SIZE", str, "Most memory for buffers (default 512MiB).", parse_size),
    "dry_run": Flag("--dry-run", bool, "Check and plan, but write nothing."),
    "force": Flag("--force", bool, "Replace an output that exists."),
    "wait": Flag("--wait SECONDS", float, "Wait this long for another writer (default 600)."),
    "if_version": Flag("--if-version N", int, "Commit only on top of this version."),
    "once": Flag("--once KEY", str, "Do nothing if this key is already committed."),
}
CLUSTER_FLAGS: Mapping[str, Flag] = {
    "coordinator": Flag("--coordinator HOST:PORT", str, "Where process 0 listens."),
    "num_processes": Flag("--num-processes N", int, "How many processes share the work."),
    "process_id": Flag("--process-id I", int, "Which of them this is; 0 is the chief."),
    "cluster": Flag("--cluster HOW", str, "Instead of those three: tf-config or auto."),
    "cluster_timeout": Flag(
        "--cluster-timeout SECONDS", float, "Wait this long for a process (default 60)."
    ),
}
JSON_FLAG = Flag("--json", bool, "Print one JSON object.")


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
COMMIT = ("dry_run", "wait", "if_version", "once")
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
PickForTerms = Annotated[
    Pick,
    Flags(
        *_TABLES, "rename", *_HINTS, *_RECORDS, rename="Give a table of X the set's name (repeats)."
    ),
]
LayoutFlags = Annotated[
    Target, Flags("topology", "shards", "hosts", "strategy", "stack", "batch_size")
]
Reading = Annotated[Run, Flags("memory")]
Writing = Annotated[Run, Flags("memory", "dry_run", "force")]
Committing = Annotated[Run, Flags("memory", *COMMIT)]
CommittingOrWriting = Annotated[Run, Flags("memory", "force", *COMMIT)]

SetArgument = Annotated[str, usage("SET", "A table set's directory.")]
SourceArgument = Annotated[str, usage("SOURCE", "A table set, checkpoint or file of arrays.")]
OptimizerOption = Annotated[str | None, usage("--optimizer O", "Such as rmsprop, adagrad or adam.")]
SettingsOption = Annotated[
    list[str] | None, usage("--set K=V", "A setting, such as lr=0.01 (repeats).")
]
CarriedOption = Annotated[
    bool, usage("--carried", "Check the rest of a checkpoint too, such as dense weights.")
]
LimitsOption = Annotated[
    str | None, usage("--limits FILE", "FDO limits from fdo scan --json, or - for stdin.")
]
InitOption = Annotated[str, usage("--init HOW", "New rows: normal, uniform or zeros.")]
SeedOption = Annotated[int, usage("--seed N", "The same new rows in any layout.")]
ScaleOption = Annotated[
    str | None, usage("--init-scale X", "Their spread: a number, or table for its own.")
]
