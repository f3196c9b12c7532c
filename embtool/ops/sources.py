"""Opening a SOURCE, and picking tables from it."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, TypeVar

import xxhash

from embtool.containers.options import RecordOptions
from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, listed, log, unknown
from embtool.layout.target import parse_source_layout
from embtool.storage.inputs import PathLike, locate
from embtool.storage.location import Location
from embtool.storage.publishing import new_token
from embtool.tables.bounds import INT32_MAX, MAX_TABLES
from embtool.tables.table import Table
from embtool.tableset import TableSet

if TYPE_CHECKING:
    from embtool.formats.arrays.increment import Increment
    from embtool.formats.interface import Hints

Item = TypeVar("Item", str, PathLike, int)

_VERSIONED = re.compile(r"(.+)@([0-9]{1,18})")


@dataclass(frozen=True, kw_only=True)
class Pick(RecordOptions):
    """Which tables to take from a source, and what it does not record about itself.

    tables, table_ids: with neither, all. For a lone unnamed array, they give its name and id.
    rename: new names for picked tables.
    source_layout: `div[:N]`, `mod[:N]` or a topology.
    spec: a SparseCore checkpoint's spec, if it lies elsewhere.

    The keywords of `RecordOptions` say how to read every file of text or columns in the call.
    """

    tables: Sequence[str] = ()
    table_ids: Sequence[int] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    source_layout: str | None = None
    spec: PathLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.tables, str):
            object.__setattr__(self, "tables", (self.tables,))
        if isinstance(self.table_ids, int):
            object.__setattr__(self, "table_ids", (self.table_ids,))
        for table_id in self.table_ids:
            if not -1 <= table_id <= INT32_MAX:
                raise BadInput(f"--table-id must be from -1 to {INT32_MAX}, not {table_id}.")

    @property
    def records(self) -> RecordOptions:
        """Just the keywords for files of records."""
        return RecordOptions(
            **{item.name: getattr(self, item.name) for item in fields(RecordOptions)}
        )


ALL = Pick()


def as_list(given: Item | Iterable[Item] | None) -> list[Item]:
    """One name, path or number stands for a list of one. A string is never taken apart."""
    if given is None:
        return []
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    return list(given)


def split_version(name: PathLike | Location) -> tuple[Location, int | None]:
    """`ads.emb@7` is version 7 of `ads.emb`, unless a file has that very name."""
    location = locate(name)
    match = _VERSIONED.fullmatch(str(location))
    if match and not location.exists():
        return locate(match[1]), int(match[2])
    return location, None


def open_source(name: PathLike, pick: Pick = ALL, everything: bool = False) -> Source:
    """The picked tables of a source. With `everything`, a model's arrays need no picking."""
    return pick_tables(open_whole([name], pick), pick, everything)[0]


def open_shapes(name: PathLike, pick: Pick = ALL) -> Source:
    """Like `open_source`, for a command that reads no rows. It may be a tables file."""
    return pick_tables(open_whole([name], pick, needs_rows=False), pick, everything=True)[0]


def open_whole(
    names: Sequence[PathLike | Location],
    pick: Pick,
    shard: int | None = None,
    *,
    needs_rows: bool = True,
) -> list[Source]:
    """Open sources with all of their tables. Files that make one source together become one."""
    sources, increments = open_inputs(names, pick, shard, needs_rows=needs_rows)
    if increments:
        raise BadInput(
            f"{increments[0].name} holds only the rows that changed between two versions, not "
            "whole tables. Apply it to a copy of the older version: embtool load SET FILE"
        )
    return sources


def open_inputs(
    names: Sequence[PathLike | Location],
    pick: Pick,
    shard: int | None = None,
    slots: Mapping[str, str] | None = None,
    *,
    needs_rows: bool = True,
) -> tuple[list[Source], list["Increment"]]:
    """Like `open_whole`, but files from `store --since` are opened too, in their order.

    slots: the slot that a checkpoint's array with each of these keys is.
    """
    sources: list[Source] = []
    increments: list[Increment] = []
    others = []
    for name in names:
        path, version = split_version(name)
        if snapshot := TableSet(path).find(version):
            sources.append(snapshot.source(str(name)))
        else:
            others.append((path.pinned(), version))
    if others:
        hints = replace(hints_of(pick), shard=shard, slots=slots or {})
        outside, increments = _open_outside(others, pick, hints, needs_rows=needs_rows)
        sources += outside
    for source in sources:
        if len(source.tables) > MAX_TABLES:
            raise BadInput(f"{source.name} has more than {MAX_TABLES:,} tables.")
        _warn_if_ignored(pick, source)
    return sources, increments


def hints_of(pick: Pick) -> "Hints":
    from embtool.formats.interface import Hints

    layout = None if pick.source_layout is None else parse_source_layout(pick.source_layout)
    spec = locate(pick.spec) if pick.spec else None
    return Hints(layout, spec, tables=pick.tables, records=pick.records)


def _open_outside(
    named: Sequence[tuple[Location, int | None]], pick: Pick, hints: "Hints", *, needs_rows: bool
) -> tuple[list[Source], list["Increment"]]:
    from embtool.containers.detect import open_container
    from embtool.containers.part_names import glob_for
    from embtool.formats.arrays.increment import find_increment
    from embtool.formats.catalog import all_formats, recognise
    from embtool.formats.checkpoints.tables_source import is_tables_file, read_tables_file

    sources, increments = [], []
    families: dict[tuple[str, str], list[tuple[Location, Location]]] = {}
    part_files = []
    for path, version in named:
        with open_container(path, pick.records) as container:
            if increment := find_increment(container):
                _check_has_no_version(path, "an increment", version)
                increments.append(increment)
                continue
            if is_tables_file(container):
                if needs_rows:
                    raise BadInput(
                        f"{container.name} is a tables file, which has shapes but no rows. It "
                        "serves plan and fdo scan, and describes a checkpoint as --spec."
                    )
                _check_has_no_version(path, "a tables file", version)
                sources.append(_as_read_from([path], read_tables_file(container)))
                continue
            found = recognise(container)
            if not found.has_versions:
                _check_has_no_version(path, found.name, version)
            if found.has_parts:
                part_files.append(path)
            if (glob := glob_for(part_files[-2:])) and len(pick.tables) < 2 and not pick.rename:
                raise BadInput(
                    f"{part_files[-2]} and {path} are named like parts of one table. Give their "
                    f"directory, or quote the glob: '{glob}'. If each is a table, name each with "
                    "--table."
                )
            if family := found.family(path):
                families.setdefault((found.name, family), []).append((path, container.file()))
            else:
                source = found.read(container, replace(hints, version=version))
                sources.append(_as_read_from([path], source))
    for (name, _), files in families.items():
        read_family = all_formats()[name].read_family
        assert read_family is not None
        given, readable = zip(*files, strict=True)
        sources.append(_as_read_from(given, read_family(readable, hints)))
    return [_identified(source, pick.records) for source in sources], increments


def _check_has_no_version(path: Location, what: str, version: int | None) -> None:
    if version is not None:
        raise BadInput(f"{path} is {what}, which has no versions: leave out @{version}.")


def _as_read_from(given: Sequence[Location], source: Source) -> Source:
    """Name the user's own files in place of copies in scratch. No two pipes are the same source."""
    if any(path.is_stream() for path in given):
        return replace(source, paths=(), identity=new_token())
    own = {path.key: path for path in given}
    return replace(source, paths=tuple(own.get(path.key, path) for path in source.paths))


def _identified(source: Source, options: RecordOptions) -> Source:
    states = [(info.size, info.modified) for _, info in source.files()]
    identity = xxhash.xxh3_64_hexdigest(repr((states, source.version, options)).encode())
    return replace(source, identity=source.identity or identity)


def _warn_if_ignored(pick: Pick, source: Source) -> None:
    if pick.source_layout is None:
        return
    said, actual = parse_source_layout(pick.source_layout), source.layout
    if (
        actual is None
        or actual.strategy != said.strategy
        or said.shards not in (None, actual.shards)
    ):
        how = f"records its layout, {actual}" if actual else "holds its rows in id order"
        log.warning(f"{source.name} {how}, so --source-layout does not apply to it")


def pick_tables(sources: Sequence[Source], pick: Pick, everything: bool = False) -> list[Source]:
    """Each source with just its picked tables, renamed."""
    sources = _name_unnamed(sources, pick)
    where = listed(source.name for source in sources)
    specs = [spec for source in sources for spec in source.specs.values()]
    chosen = set(picked_names(specs, pick, where)) if pick.tables or pick.table_ids else None
    kept = [
        [name for name in source.tables if name in chosen]
        if chosen is not None
        else _implied(source, everything)
        for source in sources
    ]
    names = [name for some in kept for name in some]
    for old in pick.rename:
        if old not in names:
            raise unknown("table", old, names, f"--rename in {where}")
    final = [pick.rename.get(name, name) for name in names]
    if len(set(final)) < len(final):
        twice = next(name for name in final if final.count(name) > 1)
        raise BadInput(
            f"{where}: two tables would be named {twice!r}. Take them one at a time, with --rename."
        )
    return [
        _keeping(source, {name: pick.rename.get(name, name) for name in some})
        for source, some in zip(sources, kept, strict=True)
    ]


def picked_names(tables: Iterable[Table], pick: Pick, where: object) -> list[str]:
    """The names of the tables that `pick` asks for by name or id: by default, all."""
    specs = list(tables)
    names = [spec.name for spec in specs]
    if missing := sorted(set(pick.tables).difference(names)):
        raise unknown("table", missing[0], names, where)
    by_id = {spec.table_id: spec.name for spec in specs if spec.table_id >= 0}
    for table_id in pick.table_ids:
        if table_id not in by_id:
            known = listed(f"{key} ({name})" for key, name in by_id.items()) or "none set"
            raise BadInput(f"{where}: no table has table_id {table_id}. The ids are: {known}.")
    wanted = {*pick.tables, *(by_id[table_id] for table_id in pick.table_ids)}
    return [name for name in names if name in wanted] if wanted else names


def only_table(source: Source) -> SourceTable:
    return source.tables[only_name(source.tables, source.name)]


def only_name(names: Collection[str], where: object) -> str:
    """The name of the one table that was picked, for a command that takes no more."""
    if len(names) != 1:
        raise BadInput(f"{where}: pick exactly one table with --table: {listed(names)}.")
    return next(iter(names))


def _name_unnamed(sources: Sequence[Source], pick: Pick) -> Sequence[Source]:
    if not all(source.unnamed for source in sources):
        return sources
    own = [next(iter(source.tables)) for source in sources]
    renames = len(pick.tables) == len(sources) and set(pick.tables) != set(own)
    names = pick.tables if renames else own
    ids = pick.table_ids if len(pick.table_ids) == len(sources) else [-1] * len(sources)
    named = (
        _keeping(source, {old: new}) for source, old, new in zip(sources, own, names, strict=True)
    )
    return [
        source.with_tables([only_table(source).with_spec(table_id=table_id)])
        for source, table_id in zip(named, ids, strict=True)
    ]


def _implied(source: Source, everything: bool) -> list[str]:
    names = [name for name, table in source.tables.items() if table.implied]
    if not names and everything:
        return list(source.tables)
    others = listed(
        (
            f"{name} [{table.spec.rows}, {table.spec.dim}]"
            for name, table in source.tables.items()
            if not table.implied
        ),
        most=40,
    )
    if others and not names:
        raise BadInput(
            f"{source.name} holds several arrays that could be tables. Pick with --table: {others}."
        )
    if others and not source.extras:
        log.warning(f"{source.name}: left out {others}; pick with --table to take them")
    return names


def _keeping(source: Source, names: Mapping[str, str]) -> Source:
    tables = [source.tables[old].with_spec(name=new) for old, new in names.items()]
    for table in tables:
        table.spec.check_shape()
    renames = sorted((old, new) for old, new in names.items() if old != new)
    identity = xxhash.xxh3_64_hexdigest(repr((source.identity, renames)).encode())
    layout = source.layout and source.layout.keeping(names)
    return replace(
        source.with_tables(tables), layout=layout, identity=identity if renames else source.identity
    )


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
            "The set comes first, as in: embtool load ads.emb weights.npy. "
            "A copy of a set is a set too: to write a file, use store."
        )
    return found
