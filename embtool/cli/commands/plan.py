from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated

from embtool.cli.declarations import Declaration, Section, usage
from embtool.cli.flags import LimitsOption, OptimizerOption, PickFromSource
from embtool.cli.output.bars import bar
from embtool.cli.output.replies import Reply, named_tables, table
from embtool.fdo.limits.advice import MEASURED
from embtool.ops.plan import Planning, SlicePlan, plan
from embtool.units import counted, format_size

_PARTS = ("parameters", "slots", "padding", "reserve", "total")
_MOST_STACK_LINES = 8
_MOST_REASON_LINES = 3

DECLARATION = Declaration(Section.PLAN)


def command(
    sources: Annotated[list[str], usage("SOURCE|NAME:ROWS:DIM...", "Tables, or shapes.")],
    pick: PickFromSource,
    topologies: Annotated[
        list[str] | None, usage("--topology T", "A slice, such as v5p-16 (repeats).")
    ] = None,
    optimizer: OptimizerOption = None,
    batch_size: Annotated[int | None, usage("--batch-size N", "The global batch size.")] = None,
    stack: Annotated[str | None, usage("--stack MODE", "keep (default), auto or none.")] = None,
    reserve: Annotated[
        str | None, usage("--reserve SIZE", "Memory that each device needs besides.")
    ] = None,
    dtype: Annotated[str, usage("--dtype T", "Of tables given as shapes.")] = "float32",
    limits: LimitsOption = None,
    compile: Annotated[
        bool, usage("--compile", "Ask the real TPU compiler. Needs embtool[tpu], but no TPU.")
    ] = False,
) -> Reply:
    """Show memory per device, and the smallest slices that fit.

    embtool plan ads.emb --topology v5p-16 --topology v6e-8
    embtool plan ads:40000000:128 user:900000:64 --optimizer adam
    embtool fdo scan tables.json logs/ --topology v6e-8 --batch-size 4096 \\
      --json | embtool plan tables.json --limits - --compile

    Tables and slots are counted, and a step's id buffers, activations and
    temporaries are estimated. Leave room for the dense model with --reserve.
    """
    found = plan(
        sources,
        topologies=topologies or (),
        pick=pick,
        optimizer=optimizer,
        dtype=dtype,
        stack=stack,
        batch_size=batch_size,
        reserve=0 if reserve is None else reserve,
        limits=limits,
        compile=compile,
    )
    data = {
        "tables": list(found.tables),
        "bytes": sum(spec.nbytes for spec in found.tables.values()),
        "topologies": [_slice_json(item, compile) for item in found.slices],
        "smallest": {
            name: item and _slice_json(item, compile) for name, item in found.smallest.items()
        },
    }
    return Reply(data, _lines(found))


def _slice_json(item: SlicePlan, compile: bool) -> dict[str, object]:
    compiled = {"compiles": item.compiles, "compiled_bytes_per_device": item.compiled_bytes}
    return {
        **{key: getattr(item, key) for key in ("topology", "chips", "hosts", "devices", "shards")},
        "bytes_per_device": {part: getattr(item, part) for part in _PARTS},
        "hbm_per_device": item.hbm,
        "usable_hbm_per_device": item.usable,
        "estimated_bytes_per_device": {**asdict(item.estimates), "total": item.estimates.total},
        "needed_bytes_per_device": item.needed,
        "fits": item.fits,
        "reasons": list(item.reasons),
        **(compiled if compile else {}),
        "batch_size": item.batch_size,
        "minibatching": item.minibatching,
        "limits": [asdict(demand) for demand in item.demands],
        "stacks": [asdict(stack) for stack in item.stacks],
    }


def _lines(found: Planning) -> Iterator[str]:
    specs = found.tables.values()
    yield (
        f"{counted(len(specs), 'table')}, {counted(sum(spec.rows for spec in specs), 'row')}, "
        f"{format_size(sum(spec.nbytes for spec in specs))} with slots. Sizes are per device."
    )
    if found.slices:
        yield from ("", *_slices(found.slices))
    for item in found.slices:
        if item.stacks:
            yield from ("", *_stacks(item))
    yield from ("", "The smallest slice of each generation that fits:")
    if fitting := [item for item in found.smallest.values() if item]:
        yield from _slices(fitting)
    if too_small := [name for name, item in found.smallest.items() if not item]:
        yield f"None of {', '.join(too_small)} fits."
    if any(map(_is_measured, found.slices)) and (
        guessed := [item.topology for item in fitting if item.stacks and not _is_measured(item)]
    ):
        yield (
            f"No limits were measured for {', '.join(guessed)}. Those that the log needs there may "
            "not fit: scan it with that --topology."
        )
    if any(item.stacks for item in (*found.slices, *fitting)):
        yield from ("", "~ marks an estimate of a step's id buffers, activations and temporaries.")
    if any(item.compiles is not None for item in (*found.slices, *fitting)):
        yield "The TPU compiler was asked. Nothing was executed."
    elif any(demand.basis != "default" for item in found.slices for demand in item.demands):
        yield "Only --compile checks that the limits fit a SparseCore's scratchpad."


def _is_measured(item: SlicePlan) -> bool:
    return any(demand.basis == MEASURED for demand in item.demands)


def _slices(slices: Sequence[SlicePlan]) -> list[str]:
    parts = [part for part in _PARTS if part != "reserve" or slices[0].reserve]
    compiled = ["compiled"] if any(item.compiles is not None for item in slices) else []
    rows = (
        (
            item.topology,
            item.devices,
            *(format_size(getattr(item, part)) for part in parts),
            f"~{format_size(item.estimates.total)}" if item.stacks else None,
            *([_compiled(item)] if compiled else []),
            format_size(item.usable),
            "yes" if item.fits else "no",
            f"{item.needed / item.usable:4.0%} {bar(item.needed, item.usable, 10)}",
        )
        for item in slices
    )
    lines = table(
        ("topology", "devices", *parts, "step", *compiled, "usable", "fits", "used"), rows
    )
    for item in slices:
        lines += [f"{item.topology}: {reason}" for reason in item.reasons[:_MOST_REASON_LINES]]
        if rest := item.reasons[_MOST_REASON_LINES:]:
            lines.append(f"{item.topology}: and {len(rest):,} more; --json lists all")
    return lines


def _compiled(item: SlicePlan) -> str | None:
    if item.compiles is None:
        return None
    return "refused" if item.compiled_bytes is None else format_size(item.compiled_bytes)


def _stacks(item: SlicePlan) -> Iterator[str]:
    stacks = sorted(item.stacks, key=lambda stack: -stack.bytes_per_device)
    limits = {
        it.stack: f"{it.max_ids_per_partition}/{it.max_unique_ids_per_partition} {it.basis}"
        for it in item.demands
    }
    yield (
        f"{item.topology}: {counted(len(stacks), 'stack')} in {counted(item.shards, 'shard')}"
        + (f", batch size {item.batch_size:,}" if item.batch_size else "")
        + (", with minibatching" if item.minibatching else "")
    )
    rows = (
        (
            stack.name,
            stack.rows,
            stack.width,
            format_size(stack.bytes_per_device),
            limits[stack.name],
            named_tables(stack.tables),
        )
        for stack in stacks[:_MOST_STACK_LINES]
    )
    yield from table(("stack", "rows", "width", "size", "limits", "tables"), rows)
    if rest := stacks[_MOST_STACK_LINES:]:
        size = format_size(sum(stack.bytes_per_device for stack in rest))
        yield f"and {len(rest):,} more of {size} together; --json lists all"
