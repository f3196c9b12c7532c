from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated

from embtool.cli.declarations import Declaration, Section, usage
from embtool.cli.flags import OptimizerOption, PickFromSource
from embtool.cli.output.bars import bar
from embtool.cli.output.replies import Reply, named_tables, table
from embtool.ops.plan import Planning, SlicePlan, plan
from embtool.units import counted, format_size, parse_size

_PARTS = ("parameters", "slots", "padding", "reserve", "total")
_MOST_STACK_LINES = 8

DECLARATION = Declaration(Section.PLAN)


def command(
    sources: Annotated[list[str], usage("SOURCE|NAME:ROWS:DIM...", "Tables, or shapes.")],
    pick: PickFromSource,
    topologies: Annotated[
        list[str] | None, usage("--topology T", "A slice, such as v5p-16 (repeats).")
    ] = None,
    optimizer: OptimizerOption = None,
    batch_size: Annotated[
        int | None, usage("--batch-size N", "The global batch size, for --stack auto.")
    ] = None,
    stack: Annotated[str | None, usage("--stack MODE", "keep (default), auto or none.")] = None,
    reserve: Annotated[
        str | None, usage("--reserve SIZE", "Memory that each device needs besides.")
    ] = None,
    dtype: Annotated[str, usage("--dtype T", "Of tables given as shapes.")] = "float32",
) -> Reply:
    """Show memory per device, and the smallest slices that fit.

    embtool plan ads.emb --topology v5p-16 --topology v6e-8
    embtool plan ads:40000000:128 user:900000:64 --optimizer adam

    Only the tables and their slots are counted. Leave room for the dense
    model, activations and the runtime with --reserve.
    """
    found = plan(
        sources,
        topologies=topologies or (),
        pick=pick,
        optimizer=optimizer,
        dtype=dtype,
        stack=stack,
        batch_size=batch_size,
        reserve=0 if reserve in (None, "0") else parse_size(str(reserve)),
    )
    data = {
        "tables": list(found.tables),
        "bytes": sum(spec.nbytes for spec in found.tables.values()),
        "topologies": [_slice_json(item) for item in found.slices],
        "smallest": {name: item and _slice_json(item) for name, item in found.smallest.items()},
    }
    return Reply(data, _lines(found))


def _slice_json(item: SlicePlan) -> dict[str, object]:
    return {
        **{key: getattr(item, key) for key in ("topology", "chips", "hosts", "devices", "shards")},
        "bytes_per_device": {part: getattr(item, part) for part in _PARTS},
        "hbm_per_device": item.hbm,
        "fits": item.fits,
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


def _slices(slices: Sequence[SlicePlan]) -> list[str]:
    parts = [part for part in _PARTS if part != "reserve" or slices[0].reserve]
    rows = (
        (
            item.topology,
            item.devices,
            *(format_size(getattr(item, part)) for part in (*parts, "hbm")),
            "yes" if item.fits else "no",
            f"{item.total / item.hbm:4.0%} {bar(item.total, item.hbm, 10)}",
        )
        for item in slices
    )
    return table(("topology", "devices", *parts, "HBM", "fits", "used"), rows)


def _stacks(item: SlicePlan) -> Iterator[str]:
    stacks = sorted(item.stacks, key=lambda stack: -stack.bytes_per_device)
    yield f"{item.topology}: {counted(len(stacks), 'stack')} in {counted(item.shards, 'shard')}"
    rows = (
        (
            stack.name,
            stack.rows,
            stack.width,
            format_size(stack.bytes_per_device),
            named_tables(stack.tables),
        )
        for stack in stacks[:_MOST_STACK_LINES]
    )
    yield from table(("stack", "rows", "width", "size", "tables"), rows)
    if rest := stacks[_MOST_STACK_LINES:]:
        size = format_size(sum(stack.bytes_per_device for stack in rest))
        yield f"and {len(rest):,} more of {size} together; --json lists all"
