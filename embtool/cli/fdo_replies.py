"""What the fdo commands share: their flags, and scans and limits as JSON and as text."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
import typer

from embtool.cli.bars import bar
from embtool.cli.replies import table
from embtool.core.sizes import counted
from embtool.fdo.advice import FdoLimits, Margin, largest_buffer
from embtool.fdo.scans import Scan

TablesOption = Annotated[
    list[str] | None, typer.Option("--table", metavar="NAME", help="A table or a stack (repeats).")
]
ProgramFilter = Annotated[str | None, typer.Option(metavar="K", help="Only this program.")]
ProgramOption = Annotated[str, typer.Option(metavar="K", help="The program to file them under.")]
TopologyOption = Annotated[str | None, typer.Option(metavar="T", help="A slice, such as v5p-16.")]
BatchSizeOption = Annotated[int | None, typer.Option(metavar="N", help="The global batch size.")]
StackOption = Annotated[
    str | None, typer.Option(metavar="MODE", help="keep (default), auto or none.")
]
QuantileOption = Annotated[
    float, typer.Option(metavar="Q", help="The share of batches that the limits cover.")
]
HeadroomOption = Annotated[
    float, typer.Option(metavar="X", help="A factor on the limits: 1.2 adds 20%.")
]

_MOST_BARS = 32
_HOTTEST_IDS = 5


def summary_json(scan: Scan) -> dict[str, Any]:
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


def result_json(scan: Scan, per_batch: bool) -> dict[str, Any]:
    tops: list[list[dict[str, Any]]] = [[] for _ in scan.shard_ids]
    for shard, number, id, count in scan.hottest.tolist():
        tops[shard].append({"table": scan.setup.tables[number], "id": id, "count": count})
    columns = scan.shard_ids, scan.shard_uniques, scan.shard_senders, scan.shard_totals
    shards = [
        {"shard": shard, "ids": ids, "uniques": uniques, "sender": sender, "total_ids": total}
        | {"top": tops[shard]}
        for shard, (ids, uniques, sender, total) in enumerate(np.transpose(columns).tolist())
    ]
    by_batch = {
        "ids": scan.ids,
        "max_ids": scan.max_ids,
        "max_uniques": scan.max_uniques,
        "buffer_size_per_sc": scan.buffer_size,
        "dropped_ids": scan.dropped,
        "minibatches": scan.minibatches,
        "splits": scan.splits,
    }
    return {
        **summary_json(scan),
        "padded_samples": _padding(scan),
        "buffer_size_per_device_with_minibatching": _split_buffer(scan),
        "top_is_exact": scan.hottest_is_exact,
        "shards": shards,
        **(
            {"per_batch": {key: row.tolist() for key, row in by_batch.items()}} if per_batch else {}
        ),
    }


def _padding(scan: Scan) -> int:
    return scan.batches * (scan.setup.batch_size or 0) - (scan.samples or 0)


def _split_buffer(scan: Scan) -> int:
    """Enough under the scan's trial, and no more than the library accepts with it."""
    wanted = Margin().buffer(scan.split_buffer_size) * scan.setup.sparsecores_per_device
    max_ids = scan.trial.max_ids or max(1, int(scan.max_ids.max()))
    return min(wanted, largest_buffer(max_ids, scan.setup, minibatching=True))


def result_lines(scan: Scan, per_batch: bool) -> Iterator[str]:
    setup, found = scan.setup, result_json(scan, per_batch)
    batches = f"{scan.batches:,} batch{'es' * (scan.batches > 1)} of {setup.batch_size:,}"
    filled = f", the last filled with {counted(_padding(scan), 'empty sample')}"
    yield f"{setup.stack} on {setup.slice_name}: {batches}{filled if _padding(scan) else ''}"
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
        yield from _trial_lines(scan, found)
    yield from (f"  {line}" for line in _load_bars(found["shards"]))
    if per_batch:
        rows = zip(range(scan.batches), *found["per_batch"].values(), strict=True)
        yield from (f"  {line}" for line in table(["batch", *found["per_batch"]], rows))
    yield ""


def _trial_lines(scan: Scan, found: dict[str, Any]) -> Iterator[str]:
    tried = ", ".join(f"{name} {value}" for name, value in found["tried"].items() if value)
    share = _percent(found["dropped_ids"] / max(1, found["ids"]))
    yield f"  under {tried}: {counted(found['dropped_ids'], 'id')} dropped ({share})"
    if (minibatches := found["max_minibatches"]) > 1:
        stuck = found["dropped_ids_with_minibatching"]
        fate = "still dropped" if scan.flavor == "jax" else "in buckets that TensorFlow refuses"
        yield (
            f"  or up to {minibatches} minibatches, with a buffer of {_split_buffer(scan)} per "
            f"device{f' and {stuck:,} {fate}' if stuck else ''}"
        )


def _load_bars(shards: Sequence[dict[str, Any]]) -> list[str]:
    fullest = sorted(shards, key=lambda item: -item["ids"])[:_MOST_BARS]
    rows = [
        (
            *(item["shard"], item["ids"], item["uniques"]),
            " ".join(f"{top['table']} {top['id']}" for top in item["top"][:1]),
            bar(item["ids"], fullest[0]["ids"]),
        )
        for item in (shards if len(shards) <= _MOST_BARS else fullest)
    ]
    rest = [f"and {counted(len(shards) - len(rows), 'lighter shard')}"] * (len(rows) < len(shards))
    return table(("shard", "ids", "uniques", "hottest", "load"), rows) + rest


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def limits_json(limits: Sequence[FdoLimits]) -> list[dict[str, Any]]:
    return [asdict(item) for item in limits]


def limits_lines(limits: Sequence[FdoLimits]) -> Iterator[str]:
    """Keyword arguments of the library's `TableSpec`, under comments."""
    for item in limits:
        where = item.topology or f"{item.shards} SparseCores"
        size = f", batch size {item.batch_size}" if item.batch_size else ""
        yield f"# {item.stack} on {where}{size}: {item.basis}{_cost(item)}"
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
        cost += f", {'' if item.drop_rate_is_exact else 'at least '}{_percent(item.drop_rate)}"
        cost += " of ids dropped"
    if item.drop_rate_with_minibatching is not None:
        cost += f" ({_percent(item.drop_rate_with_minibatching)} with minibatching)"
    return cost
