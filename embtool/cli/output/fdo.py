"""What the fdo commands share: their flags, and scans and limits as JSON and as text."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, TypedDict

import numpy as np

from embtool.cli.declarations import usage
from embtool.cli.output.bars import bar
from embtool.cli.output.replies import table
from embtool.fdo.limits.advice import FdoLimits, Margin, largest_buffer
from embtool.fdo.statistics.scans import Scan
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


class HotId(TypedDict):
    table: str
    id: int
    count: int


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
    for shard, number, id, count in scan.hottest.tolist():
        shards[shard]["top"].append(HotId(table=scan.setup.tables[number], id=id, count=count))
    return shards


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
        "top_is_exact": scan.hottest_is_exact,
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
    return min(wanted, largest_buffer(max_ids, scan.setup, minibatching=True))


def result_lines(scan: Scan, *, per_batch: bool) -> Iterator[str]:
    setup, found = scan.setup, summary_json(scan)
    batches = "1 batch" if scan.batches == 1 else f"{scan.batches:,} batches"
    title = f"{setup.stack} on {setup.slice_name}: {batches} of {setup.batch_size:,}"
    if padding := _padding(scan):
        title += f", the last filled with {counted(padding, 'empty sample')}"
    yield title
    shard = int(scan.shard_ids.argmax())
    yield (
        f"  max ids {found['max_ids']} (median {found['median_max_ids']}), max unique ids "
        f"{found['max_uniques']}, buffer {found['buffer_size_per_sc']} per SparseCore"
    )
    if found["ids"]:
        yield f"  fullest partition: SparseCore {scan.shard_senders[shard]} to shard {shard}"
        hottest = scan.hottest[np.argsort(-scan.hottest[:, 3], kind="stable")[:_HOTTEST_IDS]]
        named = [f"{setup.tables[number]} {id} ({count:,})" for _, number, id, count in hottest]
        yield f"  hottest ids{'' if scan.hottest_is_exact else ', estimated'}: {', '.join(named)}"
    if scan.trial:
        yield from _trial_lines(scan)
    yield from (f"  {line}" for line in _load_bars(_shard_loads(scan)))
    if per_batch:
        columns = _by_batch(scan)
        rows = zip(range(scan.batches), *columns.values(), strict=True)
        yield from (f"  {line}" for line in table(["batch", *columns], rows))
    yield ""


def _trial_lines(scan: Scan) -> Iterator[str]:
    tried = ", ".join(f"{name} {value}" for name, value in asdict(scan.trial).items() if value)
    dropped = int(scan.dropped.sum())
    share = _percent(dropped / max(1, scan.ids.sum()))
    yield f"  under {tried}: {counted(dropped, 'id')} dropped ({share})"
    if (minibatches := scan.minibatches.max()) > 1:
        buffer = _split_buffer(scan)
        line = f"  or up to {minibatches} minibatches, with a buffer of {buffer} per device"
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
    """Keyword arguments of the library's `TableSpec`, under comments."""
    for item in limits:
        size = f", batch size {item.batch_size}" if item.batch_size else ""
        yield f"# {item.stack} on {item.slice.name}{size}: {item.basis}{_cost(item)}"
        yield f"max_ids_per_partition={item.max_ids_per_partition},"
        yield f"max_unique_ids_per_partition={item.max_unique_ids_per_partition},"
        buffer = (
            f"suggested_coo_buffer_size_per_device={item.suggested_coo_buffer_size_per_device},"
        )
        if item.needs_minibatching:
            buffer += f"  # {item.coo_buffer_size_without_minibatching} without minibatching"
        yield buffer


def _cost(item: FdoLimits) -> str:
    if item.batches_over is None:
        return ""
    if not item.batches_over:
        return ", nothing dropped"
    cost = f", {item.batches_over:,} of {item.batches:,} batches over"
    if item.drop_rate is not None:
        bound = "" if item.drop_rate_is_exact else "at least "
        cost += f", {bound}{_percent(item.drop_rate)} of ids dropped"
    if item.drop_rate_with_minibatching is not None:
        cost += f" ({_percent(item.drop_rate_with_minibatching)} with minibatching)"
    return cost
