"""What a command module declares: its own arguments and options, and its `DECLARATION`."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import typer

from embtool.cli.completion import COMPLETERS
from embtool.ops.sources import split_version
from embtool.storage.location import STANDARD_STREAM
from embtool.tableset import TableSet


def usage(spelling: str, help: str, *, hidden: bool = False) -> object:
    """Declare an argument or an option as the help shows it: `DIR`, `--quick`, `--limit -n N`."""
    names = spelling.split()
    metavar = None if names[-1].startswith("-") else names.pop()
    if names:
        complete = COMPLETERS.get(names[0])
        return typer.Option(
            *names, metavar=metavar, help=help, hidden=hidden, autocompletion=complete
        )
    return typer.Argument(metavar=metavar, help=help)


class Section(enum.Enum):
    """The headings of `embtool --help`, in order."""

    MOVE = "Move tables"
    READ = "Look at them"
    CHANGE = "Change them"
    HISTORY = "History"
    PLAN = "Plan a slice"
    OTHER = "Other"


class Sharing(enum.Enum):
    """How the processes of a cluster take part in one run of a command."""

    CHIEF_ALONE = enum.auto()
    TOGETHER = enum.auto()
    TOGETHER_WITH_CHIEFS_STDIN = enum.auto()  # The chief first sends its stdin to the others.


@dataclass(frozen=True)
class Declaration:
    """A command's place in the help and in a cluster.

    Each function is called with the command's arguments and flags that its parameters name.

    section: its heading in the help. A subcommand has none.
    sharing: how processes share it. Without one, the chief always runs it alone.
    watched_set: the set whose versions an evaluator verifies meanwhile.
    evaluator_runs_it: an evaluator runs the command itself instead.
    uses_accelerator: whether JAX may claim a GPU or TPU for it.
    """

    section: Section | None = None
    sharing: Callable[..., Sharing] | None = None
    watched_set: Callable[..., str | None] = lambda: None
    evaluator_runs_it: bool = False
    uses_accelerator: Callable[..., bool] = lambda: False


def together(streams: Sequence[str] = (), small_files: Sequence[str | None] = ()) -> Sharing:
    """All processes share the work, as far as `-` among these arguments allows.

    Only the chief has the user's stdin and stdout. It can pass a small file on, but not a stream.
    """
    if STANDARD_STREAM in streams:
        return Sharing.CHIEF_ALONE
    if STANDARD_STREAM in small_files:
        return Sharing.TOGETHER_WITH_CHIEFS_STDIN
    return Sharing.TOGETHER


def set_argument(path: str) -> str:
    """Watch the command's SET, which may not exist yet."""
    return path


def source_if_set(source: str) -> str | None:
    """Watch the command's SOURCE without its version, if it is a table set."""
    root, _ = split_version(source)
    return str(root) if TableSet(root).exists() else None
