from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, TypedDict

from embtool.cli.declarations import Declaration, Section, source_if_set, usage
from embtool.cli.flags import PickFromSource, Reading, SourceArgument
from embtool.cli.output.bars import bar
from embtool.cli.output.replies import Reply, table
from embtool.errors import listed
from embtool.layout.layout import layout_to_json
from embtool.ops.read.inspect import Inspection, inspect
from embtool.tables.table import Table, settings_text
from embtool.units import counted, format_size, natural_key

DECLARATION = Declaration(Section.READ, watched_set=source_if_set)
_MOST_CARRIED = 40
_OF_VALUES = ("min", "max", "mean", "std", "zeros", "not_finite")
_STATISTICS = (*_OF_VALUES, "zero_rows", "min_norm", "mean_norm", "max_norm")


def command(
    source: SourceArgument,
    pick: PickFromSource,
    run: Reading,
    per_shard: Annotated[bool, usage("--per-shard", "Rows and bytes of each shard.")] = False,
    stats: Annotated[bool, usage("--stats", "Statistics of values and rows; reads all.")] = False,
) -> Reply:
    """Show tables, slots, layout and carried arrays.

    embtool inspect ads.emb --per-shard
    """
    found = inspect(source, pick=pick, stats=stats, run=run)
    size = sum(spec.nbytes for spec in found.tables.values())
    shards = _shards_json(found) if per_shard else []
    data: dict[str, object] = {
        "format": found.format,
        "version": found.version,
        "layout": layout_to_json(found.layout),
        "bytes": size,
        "tables": [_table_json(found, spec) for spec in found.tables.values()],
        "carried": found.carried,
    }
    if found.disk:
        data["disk"] = vars(found.disk)
    if found.shard is not None:
        data["shard"] = found.shard
    if per_shard:
        data["shards"] = shards
    return Reply(data, _lines(found, size, shards))


def _table_json(found: Inspection, spec: Table) -> dict[str, object]:
    data: dict[str, object] = {
        "name": spec.name,
        "rows": spec.rows,
        "dim": spec.dim,
        "dtype": spec.dtype.name,
        "step": spec.step,
        "slots": list(spec.slots),
        "optimizer": spec.optimizer and asdict(spec.optimizer),
        "table_id": spec.table_id,
        "config_bytes": len(spec.config),
        "has_keys": spec.name in found.keyed,
        "bytes": spec.nbytes,
    }
    if found.shard is not None:
        data["shard_rows"] = found.shard_rows(spec.name)[found.shard]
    if found.statistics:
        data["stats"] = {array: vars(item) for array, item in found.statistics[spec.name].items()}
    return data


class _Shard(TypedDict):
    shard: int
    host: int
    rows: int
    bytes: int
    tables: dict[str, int]


def _shards_json(found: Inspection) -> list[_Shard]:
    rows = {name: found.shard_rows(name) for name in found.tables}
    shards = []
    for shard in range(found.layout.shards):
        held = {name: counts[shard] for name, counts in rows.items()}
        size = sum(count * found.tables[name].row_bytes for name, count in held.items())
        host = shard // found.layout.shards_per_host
        shards.append(
            _Shard(shard=shard, host=host, rows=sum(held.values()), bytes=size, tables=held)
        )
    return shards


def _lines(found: Inspection, size: int, shards: list[_Shard]) -> Iterator[str]:
    version = "" if found.version is None else f", version {found.version}"
    yield f"{found.name}: {found.format}{version}, {format_size(size)} in {found.layout}"
    yield ""
    header = ("table", "rows", "dim", "dtype", "step", "optimizer", "slots", "size")
    yield from table(header, map(_table_row, _sorted_tables(found)))
    if notes := list(_notes(found)):
        yield from ("", *notes)
    if found.carried:
        yield from ("", *_carried_lines(found))
    if shards:
        largest = max(item["bytes"] for item in shards)
        loads = (
            (item["shard"], item["host"], item["rows"], item["bytes"], bar(item["bytes"], largest))
            for item in shards
        )
        yield from ("", *table(("shard", "host", "rows", "bytes", "load"), loads))
    if found.statistics:
        rows = (
            (spec.name, array, *(getattr(item, key) for key in _STATISTICS))
            for spec in _sorted_tables(found)
            for array, item in found.statistics[spec.name].items()
        )
        yield from ("", *table(("table", "array", *_STATISTICS), rows))


def _sorted_tables(found: Inspection) -> list[Table]:
    """For the text alone. JSON keeps the source's order."""
    return [found.tables[name] for name in sorted(found.tables, key=natural_key)]


def _carried_lines(found: Inspection) -> Iterator[str]:
    shown = sorted(found.carried, key=lambda item: natural_key(item["key"]))[:_MOST_CARRIED]
    rows = ((item["key"], str(list(item["shape"])), item["dtype"]) for item in shown)
    yield from table(("carried array", "shape", "dtype"), rows)
    if more := len(found.carried) - len(shown):
        yield f"and {more:,} more, which --json lists"


def _table_row(spec: Table) -> tuple[object, ...]:
    optimizer, slots = spec.optimizer and spec.optimizer.name, ",".join(spec.slots)
    size = format_size(spec.nbytes)
    return spec.name, spec.rows, spec.dim, spec.dtype.name, spec.step, optimizer, slots, size


def _settings_lines(found: Inspection) -> Iterator[str]:
    """Tables with the same settings share a line."""
    holders = defaultdict(list)
    for spec in _sorted_tables(found):
        if spec.optimizer and spec.optimizer.settings:
            holders[settings_text(spec.optimizer.settings)].append(spec.name)
        if spec.table_id >= 0:
            holders[f"table_id={spec.table_id}"].append(spec.name)
        if spec.name in found.keyed:
            holders["keys=yes"].append(spec.name)
    facts = defaultdict(list)
    for fact, names in holders.items():
        is_all = len(names) == len(found.tables) > 1
        facts["every table" if is_all else ", ".join(names)].append(fact)
    for who, held in facts.items():
        yield f"{who}: {' '.join(held)}"


def _notes(found: Inspection) -> Iterator[str]:
    if (shard := found.shard) is not None:
        held = (f"{counted(found.shard_rows(it)[shard], 'row')} of {it}" for it in found.tables)
        yield f"this file is shard {shard} of {found.layout.shards}, with {listed(held)}"
    yield from _settings_lines(found)
    if disk := found.disk:
        yield (
            f"on disk: {format_size(disk.total_bytes)}; this version takes "
            f"{format_size(disk.version_bytes)}, with {counted(disk.deltas, 'delta')}; "
            f"history starts at version {disk.oldest_version} (keep {disk.keep})"
        )
    for stack in found.layout.stacks:
        line = f"stack {stack.name}: {', '.join(stack.tables)}"
        if stack.limits:
            line += f"; max ids {stack.limits.max_ids}, unique {stack.limits.max_uniques}"
        yield line
