import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, TypeVar

import numpy as np

from embtool.cli.declarations import Declaration, Section, source_if_set, usage
from embtool.cli.flags import Flags, PickOneFromSource, SourceArgument
from embtool.cli.output.json_text import SpooledList
from embtool.cli.output.listings import key_cell
from embtool.cli.output.replies import Reply
from embtool.containers.spelling import parse_integer
from embtool.engine.run import Run
from embtool.errors import BadInput, log
from embtool.ops.read.lookup.lookup import Rows, lookup_batches
from embtool.ops.sources import split_version
from embtool.tables.table import PARAMETERS
from embtool.units import counted

T = TypeVar("T")
CONTEXT = {"ignore_unknown_options": True}  # So that -1 is reported as an id, not as an option.
_PIECE_VALUES = 1 << 16

DECLARATION = Declaration(Section.READ, watched_set=source_if_set)


def command(
    source: SourceArgument,
    pick: PickOneFromSource,
    run: Annotated[Run, Flags("memory", "force")],
    as_json: bool,
    ids: Annotated[list[str] | None, usage("[ID]...", "Row numbers.")] = None,
    ids_file: Annotated[
        str | None, usage("--ids FILE", "Ids as text, .npy or .npz, or - for stdin.")
    ] = None,
    keys: Annotated[list[str] | None, usage("--key K", "A row by its key (repeats).")] = None,
    shard_id: Annotated[int | None, usage("--shard-id I", "All rows of this shard.")] = None,
    slots: Annotated[bool, usage("--slots", "The slots too.")] = False,
    show_keys: Annotated[bool, usage("--show-keys", "Each row's key too, after its id.")] = False,
    where: Annotated[bool, usage("--where", "Each row's host, shard and offset too.")] = False,
    combiner: Annotated[
        str | None, usage("--combiner C", "Pool bags of ids: sum, mean or sqrtn.")
    ] = None,
    output: Annotated[
        str | None, usage("--output FILE", "Write .npy or .npz; - is .npy on stdout.")
    ] = None,
) -> Reply:
    """Print rows by id, in the order asked.

    embtool lookup ads.emb 7 42 --slots
    seq 0 99 | embtool lookup ads.emb --ids - --json
    embtool lookup ads.emb --ids bags.npz --combiner mean --output pooled.npy
    """
    for word in (source, *(ids or ())):
        if word.startswith("--"):
            raise BadInput(f"No such option: {word}. See: embtool lookup --help")
    if ids and ids_file is not None:
        raise BadInput("give ids as arguments or with --ids, but not both.")
    if show_keys and output is not None:
        raise BadInput("--output writes no keys: drop --show-keys.")
    wanted = [parse_integer(word, f"{source}: id") for word in ids] if ids else ids_file
    batches = lookup_batches(
        source,
        wanted,
        pick=pick,
        keys=keys or (),
        shard_id=shard_id,
        slots=slots,
        combiner=combiner,
        show_keys=show_keys or (as_json and output is None),
        run=run,
    )
    if output is not None:
        from embtool.ops.read.lookup.save_rows import save_rows  # Printing needs no writer.

        if as_json and output == "-":
            raise BadInput("stdout cannot take both the rows and --json.")
        inputs = [str(split_version(source)[0]), *filter(None, [ids_file])]
        rows = save_rows(batches, output, where=where, inputs=inputs, run=run)
        line = f"{output}: wrote {counted(rows, 'row')}"
        return Reply(
            {"path": output, "rows": rows, "written": True}, [line], stdout_is_taken=output == "-"
        )
    first = next(batches)  # So that a bad source or id is reported before anything is printed.
    if show_keys and first.keys is None:
        log.warning(f"{source}: table {first.table.name!r} has no keys to show")
    pieces = (piece for batch in itertools.chain([first], batches) for piece in _pieces(batch))
    if as_json:
        return Reply({"table": first.table.name, **_json_lists(pieces, where)}, ())
    return Reply({}, _lines(pieces, where))


def _pieces(rows: Rows) -> Iterator[Rows]:
    """Split the rows into small pieces, since as text they take many times their own size."""
    step = max(1, _PIECE_VALUES // rows.table.dim)
    for start in range(0, max(1, len(rows.parameters)), step):
        arrays = {
            name: _printable(values[start : start + step]) for name, values in rows.arrays.items()
        }
        if rows.offsets is None:
            part, offsets = slice(start, start + step), None
        else:
            edges = rows.offsets[start : start + step + 1]
            part, offsets = slice(edges[0], edges[-1]), edges - edges[0]
        keys = rows.keys and rows.keys[part]
        yield replace(rows, ids=rows.ids[part], arrays=arrays, offsets=offsets, keys=keys)


def _by_row(rows: Rows, names: list[T]) -> list[T] | list[list[T]]:
    """List each row's id or key, or for pooled rows those in each bag."""
    if rows.offsets is None:
        return names
    return [names[start:stop] for start, stop in itertools.pairwise(rows.offsets.tolist())]


def _field(rows: Rows, names: list[str]) -> list[str]:
    return [",".join(item) if isinstance(item, list) else item for item in _by_row(rows, names)]


def _printable(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.dtype.name == "bfloat16" else values


def _lines(pieces: Iterable[Rows], where: bool) -> Iterator[str]:
    """Yield tab-separated fields: the id, its key and place, then each array's values."""
    for rows in pieces:
        fields = [_field(rows, list(map(str, rows.ids.tolist())))]
        if rows.keys is not None:
            fields.append(_field(rows, list(map(key_cell, rows.keys))))
        if where:
            for name, values in rows.where().items():
                fields.append([f"{name}={value}" for value in values.tolist()])
        for name, values in rows.arrays.items():
            label = "" if name == PARAMETERS else f"{name}="
            texts = values.astype(str).tolist()
            fields.append(
                [label + (text if values.ndim == 1 else " ".join(text)) for text in texts]
            )
        if len(rows.parameters):
            yield "\n".join(map("\t".join, zip(*fields, strict=True)))


def _json_lists(pieces: Iterable[Rows], where: bool) -> dict[str, object]:
    """A list for each field, with an entry for each row. Those of the slots are under `slots`."""
    lists: dict[str, SpooledList] = defaultdict(SpooledList)
    slots: dict[str, SpooledList] = defaultdict(SpooledList)
    for rows in pieces:
        lists["ids"].extend(_by_row(rows, rows.ids.tolist()))
        if rows.keys is not None:
            lists["keys"].extend(_by_row(rows, list(rows.keys)))
        if where:
            places = {name: values.tolist() for name, values in rows.where().items()}
            by_row = zip(*places.values(), strict=True)
            lists["where"].extend([dict(zip(places, row, strict=True)) for row in by_row])
        for name, values in rows.arrays.items():
            (lists if name == PARAMETERS else slots)[name].extend(values.tolist())
    return {**lists, "slots": slots} if slots else dict(lists)
