"""What the fdo commands share: their flags, and scans and limits as JSON and as text."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, TypedDict

import numpy as np

from embtool.cli.declarations import usage
from embtool.cli.output.bars import bar
from embtool.cli.output.replies import table
from embtool.errors import listed
from embtool.fdo.limits.advice import FdoLimits, Margin
from embtool.fdo.statistics.scans import Scan, Trial
from embtool.layout.memory import DEFAULT_LIMIT, largest_buffer
from embtool.layout.slices import Slice
from embtool.units import counted

TablesOption = Annotated[list[str] | None, usage("--table NAME", "A table or a stack (repeats).")]
ProgramFilter = Annotated[str | None, usage("--program-key K", "Only this program.")]
ProgramOption = Annotated[str, usage("--program-key K", "The program to file them under.")]
TopologyOption = Annotated[str | None, usage("--topology T", "A slice, such as v5p-16.")]
BatchSizeOption = Annotated[int | None, usage("--batch-size N", "The global batch size.")]
StackOption = Annotated[str | None, usage("--stack MODE", "keep (default), auto or none.")]
QuantileOption = Annotated[
    float, usage("--quantile Q", "The share of batches that the limits cover.")
]
HeadroomOption = Annotated[float, usage("--headroom X", "A factor on the limits: 1.2 adds 20%.")]

_MOST_BARS = 32
_HOTTEST_IDS = 5
_LIBRARY_DEFAULT = Trial(DEFAULT_LIMIT, DEFAULT_LIMIT)


class Summary(TypedDict):
    """A scan in a few figures. None means that its origin does not record the figure."""

    program_key: str
    origin: str
    flavor: str
    topology: str | None
    batch_size: int | None
    stack: str
    tables: tuple[str, ...]
    batches: int
    samples: int | None
    ids: int | None
    max_ids: int
    max_uniques: int
    median_max_ids: int
    p99_max_ids: int
    buffer_size_per_sc: int
    tried: dict[str, int | None] | None
    dropped_ids: int | None
    dropped_ids_with_minibatching: int | None
    max_minibatches: int | None


class Recorded(TypedDict):
    """The limits that the source records for a stack, and what they cost without minibatching."""

    max_ids: int | None
    max_uniques: int | None
    batches_over: int
    dropped_ids: int


class HotId(TypedDict):
    """The true count is from `count` to `count + count_error`."""

    table: str
    id: int
    count: int
    count_error: int


class ShardLoad(TypedDict):
    """A shard's largest partition and its sender, all the ids it received, and the hottest."""

    shard: int
    ids: int
    uniques: int
    sender: int
    total_ids: int
    top: list[HotId]


def summary_json(scan: Scan) -> Summary:
    setup = scan.setup
    return {
        "program_key": scan.program_key,
        "origin": scan.origin,
        "flavor": scan.flavor,
        "topology": setup.topology,
        "batch_size": setup.batch_size,
        "stack": setup.stack,
        "tables": setup.tables,
        "batches": scan.batches,
        "samples": scan.samples,
        "ids": _total(scan.ids),
        "max_ids": int(scan.max_ids.max()),
        "max_uniques": int(scan.max_uniques.max()),
        "median_max_ids": _quantile(scan.max_ids, 0.5),
        "p99_max_ids": _quantile(scan.max_ids, 0.99),
        "buffer_size_per_sc": int(scan.buffer_size.max()),
        "tried": asdict(scan.trial) if scan.trial else None,
        "dropped_ids": _total(scan.dropped),
        "dropped_ids_with_minibatching": _total(scan.dropped_with_minibatching),
        "max_minibatches": int(scan.minibatches.max()) if scan.minibatches.size else None,
    }


def _total(counts: np.ndarray) -> int | None:
    return int(counts.sum()) if counts.size else None


def _quantile(demands: np.ndarray, quantile: float) -> int:
    return Margin(quantile).limit(demands) if demands.any() else 0


def _shard_loads(scan: Scan) -> list[ShardLoad]:
    columns = scan.shard_ids, scan.shard_uniques, scan.shard_senders, scan.shard_totals
    shards = [
        ShardLoad(shard=shard, ids=ids, uniques=uniques, sender=sender, total_ids=total, top=[])
        for shard, (ids, uniques, sender, total) in enumerate(np.transpose(columns).tolist())
    ]
    for shard, hot in zip(scan.hottest[:, 0].tolist(), _hot_ids(scan), strict=True):
        shards[shard]["top"].append(hot)
    return shards


def _hot_ids(scan: Scan) -> list[HotId]:
    rows = zip(scan.hottest.tolist(), scan.hottest_errors.tolist(), strict=True)
    return [
        HotId(table=scan.setup.tables[number], id=id, count=count, count_error=error)
        for (_, number, id, count), error in rows
    ]


def _ids_by_table(scan: Scan) -> dict[str, int]:
    return dict(zip(scan.setup.tables, scan.hottest_shard_by_table.tolist(), strict=True))


def _recorded(scan: Scan) -> Recorded | None:
    if not (limits := Trial.of(scan.recorded)):
        return None
    return Recorded(
        max_ids=limits.max_ids,
        max_uniques=limits.max_uniques,
        batches_over=int(scan.over(limits).sum()),
        dropped_ids=int(scan.dropped_by_recorded.sum()),
    )


def _by_batch(scan: Scan) -> dict[str, list[int]]:
    columns = {
        "ids": scan.ids,
        "max_ids": scan.max_ids,
        "max_uniques": scan.max_uniques,
        "buffer_size_per_sc": scan.buffer_size,
        "dropped_ids": scan.dropped,
        "minibatches": scan.minibatches,
        "splits": scan.splits,
    }
    return {key: column.tolist() for key, column in columns.items()}


def result_json(scan: Scan, *, per_batch: bool) -> dict[str, object]:
    result = {
        **summary_json(scan),
        "padded_samples": _padding(scan),
        "buffer_size_per_device_with_minibatching": _split_buffer(scan),
        "recorded": _recorded(scan),
        "hottest_shard": {
            "shard": int(scan.shard_totals.argmax()),
            "ids_by_table": _ids_by_table(scan),
        },
        "top_is_exact": scan.hottest_is_exact,
        "top_error": scan.largest_hot_error,
        "shards": _shard_loads(scan),
    }
    if per_batch:
        result["per_batch"] = _by_batch(scan)
    return result


def _padding(scan: Scan) -> int:
    return scan.batches * (scan.setup.batch_size or 0) - (scan.samples or 0)


def _split_buffer(scan: Scan) -> int:
    """Return a buffer that is enough under the limits tried, and that the library accepts."""
    wanted = Margin().buffer(scan.split_buffer_size) * scan.setup.sparsecores_per_device
    max_ids = scan.trial.max_ids or max(1, int(scan.max_ids.max()))
    return min(wanted, largest_buffer(max_ids, scan.setup.slice, minibatching=True))


def verdict_lines(scans: Sequence[Scan], not_counted: Sequence[str]) -> Iterator[str]:
    """For each slice, whether ids are dropped, and what each stack needs."""
    for on in dict.fromkeys(scan.setup.slice for scan in scans):
        some = [scan for scan in scans if scan.setup.slice == on]
        first, *others = _findings(some)
        yield f"{on.name}, {counted(some[0].batches, 'batch')} of {on.batch_size:,}: {first}."
        yield from (f"  {finding[0].upper()}{finding[1:]}." for finding in others)
        if not_counted:
            yield f"  This leaves out {listed(not_counted)}, which no column looks up."
        rows = []
        for scan in some:
            row: list[object] = [scan.setup.stack, f"{scan.max_ids.max()}/{scan.max_uniques.max()}"]
            if found := _recorded(scan):
                limits = f"{found['max_ids'] or '-'}/{found['max_uniques'] or '-'}"
                rows.append([*row, limits, found["batches_over"], found["dropped_ids"]])
            else:
                rows.append([*row, None, None, None])
        header = ("stack", "needs ids/uniques", "recorded", "batches over", "ids dropped")
        shown = len(header) if any(map(_recorded, some)) else 2
        yield from (f"  {line}" for line in table(header[:shown], (row[:shown] for row in rows)))
        yield ""


def _findings(scans: Sequence[Scan]) -> Iterator[str]:
    """What the given, recorded and default limits do to the stacks of one slice."""
    if tried := [scan for scan in scans if scan.trial and scan.trial != Trial.of(scan.recorded)]:
        yield f"the given limits {_drops(tried, [scan.dropped for scan in tried])}"
    if own := [scan for scan in scans if Trial.of(scan.recorded)]:
        yield f"the recorded limits {_drops(own, [scan.dropped_by_recorded for scan in own])}"
        yield from dict.fromkeys(note for scan in own for note in _caveats(scan))
    if bare := [scan for scan in scans if not Trial.of(scan.recorded)]:
        which = f" for {counted(len(bare), 'stack')}" if own else ""
        over = int(np.any([scan.over(_LIBRARY_DEFAULT) for scan in bare], axis=0).sum())
        outcome = f"drops ids in {counted(over, 'batch')}" if over else "is enough"
        yield f"no limits are recorded{which}, and the library's default of 256/256 {outcome}"


def _drops(scans: Sequence[Scan], dropped: Sequence[np.ndarray]) -> str:
    lost, total = int(np.sum(dropped)), sum(int(scan.ids.sum()) for scan in scans)
    if not lost:
        return "drop no ids"
    return f"drop {lost:,} of {total:,} ids ({_percent(lost / total)}) without minibatching"


def _caveats(scan: Scan) -> Iterator[str]:
    limits, setup = scan.recorded, scan.setup
    assert limits
    if limits.estimated:
        yield "they include estimates, made for another slice or from other stacks"
    elif not limits.are_for(setup.shards, setup.batch_size):
        size = f" and batches of {limits.batch_size:,}" if limits.batch_size else ""
        yield f"they were chosen for {limits.shards} SparseCores{size}"


def result_lines(scan: Scan, *, per_batch: bool) -> Iterator[str]:
    setup, found = scan.setup, summary_json(scan)
    batches = counted(scan.batches, "batch")
    title = f"{setup.stack} on {setup.slice_name}: {batches} of {setup.batch_size:,}"
    if padding := _padding(scan):
        title += f", the last filled with {counted(padding, 'empty sample')}"
    yield title
    shard = int(scan.shard_ids.argmax())
    yield (
        f"  max ids {found['max_ids']} (median {found['median_max_ids']}), max unique ids "
        f"{found['max_uniques']}"
    )
    if found["ids"]:
        yield f"  fullest partition: SparseCore {scan.shard_senders[shard]} to shard {shard}"
        yield from _hottest_lines(scan)
    if scan.trial:
        yield from _trial_lines(scan)
    yield from (f"  {line}" for line in _load_bars(_shard_loads(scan)))
    if per_batch:
        columns = _by_batch(scan)
        rows = zip(range(scan.batches), *columns.values(), strict=True)
        yield from (f"  {line}" for line in table(["batch", *columns], rows))
    yield ""


def _hottest_lines(scan: Scan) -> Iterator[str]:
    totals = scan.shard_totals
    skew = totals.max() / totals.mean()
    line = f"  hottest shard: {totals.argmax()}, with {skew:.3g} times the mean load"
    if len(scan.setup.tables) > 1:
        parts = sorted(_ids_by_table(scan).items(), key=lambda item: -item[1])
        line += ": " + ", ".join(f"{name} {_percent(ids / totals.max())}" for name, ids in parts)
    yield line
    named = []
    for hot in sorted(_hot_ids(scan), key=lambda item: -item["count"])[:_HOTTEST_IDS]:
        most = f" to {hot['count'] + hot['count_error']:,}" if hot["count_error"] else ""
        named.append(f"{hot['table']} {hot['id']} ({hot['count']:,}{most})")
    yield f"  hottest ids: {', '.join(named) or 'none stands out'}"
    if scan.largest_hot_error:
        yield f"  other ids may have been undercounted by up to {scan.largest_hot_error:,}"


def _trial_lines(scan: Scan) -> Iterator[str]:
    tried = ", ".join(f"{name} {value}" for name, value in asdict(scan.trial).items() if value)
    dropped = int(scan.dropped.sum())
    share = _percent(dropped / max(1, scan.ids.sum()))
    yield f"  under {tried}: {counted(dropped, 'id')} dropped ({share})"
    if (minibatches := scan.minibatches.max()) > 1:
        line = f"  or up to {minibatches} minibatches"
        if stuck := scan.dropped_with_minibatching.sum():
            fate = "still dropped" if scan.flavor == "jax" else "in buckets that TensorFlow refuses"
            line += f" and {stuck:,} {fate}"
        yield line


def _load_bars(shards: Sequence[ShardLoad]) -> list[str]:
    fullest = sorted(shards, key=lambda item: -item["ids"])[:_MOST_BARS]
    rows = []
    for item in shards if len(shards) <= _MOST_BARS else fullest:
        hottest = "{table} {id}".format_map(item["top"][0]) if item["top"] else ""
        load = bar(item["ids"], fullest[0]["ids"])
        rows.append((item["shard"], item["ids"], item["uniques"], hottest, load))
    lines = table(("shard", "ids", "uniques", "hottest", "load"), rows)
    if len(rows) < len(shards):
        lines.append(f"and {counted(len(shards) - len(rows), 'lighter shard')}")
    return lines


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def limits_json(limits: Sequence[FdoLimits]) -> list[dict[str, object]]:
    return [asdict(item) for item in limits]


def limits_lines(limits: Sequence[FdoLimits]) -> Iterator[str]:
    """Python that sets the limits in jax-tpu-embedding, in a block for each slice."""
    yield "# Run this after stacking and prepare_feature_specs_for_training."
    yield "from jax_tpu_embedding.sparsecore.lib.nn import embedding"
    for on in dict.fromkeys(item.slice for item in limits):
        yield ""
        yield from _code(on, [item for item in limits if item.slice == on])


def _code(on: Slice, limits: Sequence[FdoLimits]) -> Iterator[str]:
    """The library ignores a `TableSpec`'s limits in a stack, and limits for an unknown stack."""
    size = f", batch size {on.batch_size}" if on.batch_size else ""
    cores = limits[0].sparsecores_per_device
    yield f"# For {on.name}{size}."
    if any(item.needs_minibatching for item in limits):
        yield "# These limits and buffers need enable_minibatching=True."
    yield "limits = embedding.SparseDenseMatmulInputStats({}, {})"
    yield "for stack, max_ids, max_unique_ids, buffer_size in ["
    for item in limits:
        sizes = item.max_ids_per_partition, item.max_unique_ids_per_partition
        row = (item.stack, *sizes, item.suggested_coo_buffer_size_per_device)
        yield f"    {row!r},  # {item.basis}{_cost(item)}"
    yield "]:"
    yield "    assert stack in embedding.get_stacked_table_specs(feature_specs), stack"
    yield "    limits.max_ids_per_partition[stack] = max_ids"
    yield "    limits.max_unique_ids_per_partition[stack] = max_unique_ids"
    yield f"    limits.set_required_buffer_size_per_device(stack, buffer_size, {cores})"
    yield f"embedding.update_preprocessing_parameters(feature_specs, limits, {cores})"


def _cost(item: FdoLimits) -> str:
    if item.batches_over is None:
        return ""
    if not item.batches_over:
        return ", enough for every batch"
    cost = f", {item.batches_over:,} of {item.batches:,} batches over"
    if item.drop_rate is not None:
        bound = "" if item.drop_rate_is_exact else "at least "
        cost += f", {bound}{_percent(item.drop_rate)} of ids dropped"
    if item.drop_rate_with_minibatching is not None:
        cost += f" ({_percent(item.drop_rate_with_minibatching)} with minibatching)"
    return cost
