"""What a format module provides, and what it is given."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from embtool.containers.detect import Container
from embtool.containers.kinds import Kind
from embtool.containers.options import NO_OPTIONS, RecordOptions
from embtool.engine.sink import Sink
from embtool.engine.source import CarriedArray, Extras, Source
from embtool.errors import BadInput
from embtool.layout.layout import Layout
from embtool.layout.target import KEEP_LAYOUT, SourceLayout, Target
from embtool.storage.location import Location
from embtool.storage.publishing import Output
from embtool.tables.table import Table


@dataclass(frozen=True)
class Hints:
    """What the user said about a source.

    version: the N of `SOURCE@N`.
    tables: the names asked for, if any. A reader may leave the others out.
    shard: only this shard's rows will be read, so the others may be absent.
    records: how to read text and columns. The container was opened with them.
    slots: the slot that the array with each of these keys is, where the checkpoint does not say.
    """

    layout: SourceLayout | None = None
    spec: Location | None = None
    version: int | None = None
    tables: Sequence[str] = ()
    shard: int | None = None
    records: RecordOptions = NO_OPTIONS
    slots: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Destination:
    """Where and how to write.

    token: it is in the temporary names, and is the same in all processes.
    layout: the one to write, resolved from `target` (the user's words) and the source's own.
    shards: the only shards wanted, if not all.
    is_folder: the user ended the path with a slash.
    is_like: the source is a template with other rows in it, so all that it has must stay.
    step: the number for the checkpoint's name and for the trainer's counter, if the user gave one.
    """

    path: Location
    token: str
    layout: Layout = field(default_factory=Layout)
    target: Target = KEEP_LAYOUT
    shards: Sequence[int] = ()
    is_folder: bool = False
    is_like: bool = False
    step: int | None = None

    def file(self, path: Location | None = None) -> Output:
        """An output that is one file, by default at `self.path`."""
        if path is None and self.is_folder:
            raise BadInput(
                f"{self.path}/ is a directory, but this output is one file. Name a file."
            )
        return Output(path or self.path, self.token)

    def folder(self, path: Location | None = None) -> Output:
        """An output that is a directory, by default at `self.path`."""
        return Output(path or self.path, self.token, is_folder=True)


@dataclass(frozen=True)
class Format:
    """A format. Importing its module must be quick, so heavy libraries are imported on use.

    kinds: of the containers that it reads.
    claims: whether such a container is its own, where the kind alone does not say.
    family: for files that may be named one by one. Those of one family make one source.
    read_family: reads them in place of `read`.
    fit_layout: the layout that it will write, where that may not be the destination's.
    keeps: whether `reshard` writes this source to this place in its own format, and not as a set.
    carried: the arrays among its extras, by the keys that users know them by.
    with_carried: its extras with other values, of the same shape and dtype, in some of those.
    keys_of: the keys, spelled as `carried` does, of the arrays that a table came from.
    also_carries: other formats whose extras it writes, where a source has none of its own.
    carries_keys: whether a table's keys go back among its carried arrays.
    has_parts: it also reads a folder or a glob of files of its kinds.
    has_layout: it stores rows by shard. Otherwise in id order.
    has_limits: it records the FDO limits of the layout's stacks.
    has_versions: `SOURCE@N` means something.
    has_keys: it records a table's keys.
    has_scales: it can hold int8 parameters with their row scales.
    """

    name: str
    kinds: Collection[Kind]
    read: Callable[[Container, Hints], Source]
    write: Callable[[Source, Destination], Sink] | None = None
    suffixes: tuple[str, ...] = ()
    claims: Callable[[Container], bool] | None = None
    family: Callable[[Location], str | None] = lambda _: None
    read_family: Callable[[Sequence[Location], Hints], Source] | None = None
    fit_layout: Callable[[Source, Layout, Target], Layout] | None = None
    keeps: Callable[[Source, Location], bool] = lambda source, dest: True
    carried: Callable[[Extras], Mapping[str, CarriedArray]] | None = None
    with_carried: Callable[[Extras, Mapping[str, CarriedArray]], Extras] | None = None
    keys_of: Callable[[Table], Collection[str]] = lambda table: ()
    also_carries: tuple[str, ...] = ()
    carries_keys: Callable[[Table], bool] = lambda table: False
    has_parts: bool = False
    has_layout: bool = False
    has_limits: bool = False
    has_versions: bool = False
    has_keys: bool = False
    has_scales: bool = False

    def extras_in(self, source: Source) -> Extras | None:
        """The rest of a checkpoint that would be written along with the source's tables."""
        return next(filter(None, map(source.extras_of, (self.name, *self.also_carries))), None)


def named_together(paths: Sequence[Location]) -> str:
    """What messages call a source that was given as these files."""
    return str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
