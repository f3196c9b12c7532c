"""Opening a template, and putting a source's rows in it. Its own format then writes it."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from embtool.engine.source import Source, SourceTable
from embtool.errors import BadInput, listed, log, unknown
from embtool.formats.catalog import all_formats
from embtool.formats.checkpoints.tpu_slots import is_of_tpu_trainer, without_zero_accumulators
from embtool.formats.interface import Format
from embtool.ops.carried import check_left_behind
from embtool.ops.move.dtypes import cast_rows
from embtool.ops.move.like.dense import with_dense_of
from embtool.ops.move.like.details import LikeDetails, MatchedTable
from embtool.ops.move.like.slots import described, slots_for, warn_of_steps
from embtool.ops.read.matching import first_other_key
from embtool.ops.sources import Pick, open_whole, pick_tables
from embtool.rows.chained import ExtendedRows
from embtool.rows.readers import RowReader
from embtool.storage.inputs import PathLike
from embtool.tables.bounds import INT64_MAX
from embtool.tables.table import PARAMETERS

_WHOSE = ("template", "source")


@dataclass(frozen=True)
class Like:
    """The arguments of `store` that concern a template."""

    template: PathLike
    layout: str | None
    spec: PathLike | None
    slots: bool
    optimizer: str | None
    settings: Mapping[str, object]
    step: int | None
    dense: str | None
    carry: Sequence[str]

    def __post_init__(self) -> None:
        if self.dense not in (None, *_WHOSE):
            raise unknown("--dense", str(self.dense), _WHOSE)
        if self.step is not None and not 0 <= self.step <= INT64_MAX:
            raise BadInput(f"--step must be from 0 to {INT64_MAX}, not {self.step}.")


def filled_template(source: Source, like: Like) -> tuple[Source, Format, LikeDetails]:
    """The template with the source's rows, its format, and what came from where."""
    whole = _open_template(like, source.tables)
    format = _format_of(whole)
    _check_names(source, whole)
    (template,) = pick_tables([whole], Pick(tables=_taken(whole, source.tables)))
    source = described(source, like.optimizer, like.settings)
    tables, matched = dict(template.tables), []
    for name, table in source.tables.items():
        _check_rows_fit(table, tables[name], source, template)
        slots, outcome = slots_for(table, tables[name].spec) if like.slots else ({}, "kept")
        tables[name] = _filled(tables[name], {PARAMETERS: table.readers[PARAMETERS], **slots})
        if slots and is_of_tpu_trainer(tables[name].spec):
            tables[name] = without_zero_accumulators(tables[name], is_new=True)
        copied, kept = table.spec.rows, tables[name].spec.rows - table.spec.rows
        matched.append(MatchedTable(table=name, rows_copied=copied, rows_kept=kept, slots=outcome))
    if like.step is None:
        warn_of_steps(
            [item["table"] for item in matched if item["slots"] != "kept"], source, template
        )
    else:
        tables = {name: table.with_spec(step=like.step) for name, table in tables.items()}
    details: LikeDetails = {
        "matched": matched,
        "untouched": [name for name in tables if name not in source.tables],
    }
    if like.dense == "source":
        template, details["dense"] = with_dense_of(source, template, format)
        check_left_behind(source, details["dense"]["copied"], like.carry)
    elif like.carry:
        log.warning("the carried arrays are the template's, so --carry does not apply")
    paths, identity = (*template.paths, *source.paths), f"{template.identity}+{source.identity}"
    return replace(template, tables=tables, paths=paths, identity=identity), format, details


def _open_template(like: Like, wanted: Collection[str]) -> Source:
    """Open it so that those of its other matrices that are `wanted` can be picked."""

    def in_own_flags(text: str) -> str:
        return text.replace("--source-layout", "--like-layout").replace("--spec", "--like-spec")

    def reworded(record: logging.LogRecord) -> bool:
        record.msg = in_own_flags(record.msg)
        return True

    log.addFilter(reworded)
    try:
        pick = Pick(source_layout=like.layout, spec=like.spec)
        (whole,) = open_whole([like.template], pick)
        names = _taken(whole, wanted)
        if not all(whole.tables[name].implied for name in names):
            # A matrix leaves the carried arrays only if it is asked for.
            (whole,) = open_whole([like.template], replace(pick, tables=names))
    except BadInput as error:
        error.args = (in_own_flags(str(error)),)
        raise
    finally:
        log.removeFilter(reworded)
    return whole


def _taken(template: Source, wanted: Collection[str]) -> list[str]:
    return [name for name, table in template.tables.items() if table.implied or name in wanted]


def _format_of(template: Source) -> Format:
    format = all_formats().get(template.format)
    if format is None or format.write is None or template.extras_of(format.name) is None:
        raise BadInput(
            f"{template.name} is no trainer's checkpoint, so it cannot be a template. "
            "Start the trainer, let it save once, and give that checkpoint to --like."
        )
    return format


def _check_names(source: Source, template: Source) -> None:
    if missing := [name for name in source.tables if name not in template.tables]:
        free = [name for name in template.tables if name not in source.tables]
        raise BadInput(
            f"{template.name} has no table {listed(map(repr, missing))}. Its unmatched tables are: "
            f"{listed(free, 40) or 'none'}. Match tables with --rename OLD=NEW, or pick fewer with "
            "--table."
        )


def _check_rows_fit(table: SourceTable, own: SourceTable, source: Source, template: Source) -> None:
    new, old = table.spec, own.spec
    if new.dim != old.dim or new.rows > old.rows:
        remedy = (
            "the same width" if new.dim != old.dim else "as many rows, or shrink it with resize"
        )
        raise BadInput(
            f"table {new.name!r} is {new.rows:,} x {new.dim} in {source.name}, but "
            f"{old.rows:,} x {old.dim} in {template.name}. Give the trainer's table {remedy}."
        )
    if found := first_other_key(table, own):
        row, key, own_key = found
        raise BadInput(
            f"table {new.name!r}: row {row} is {key!r} in {source.name}, but {own_key!r} "
            f"in {template.name}. Give them one order first, with remap."
        )
    if table.keys and not own.keys:
        log.warning(
            f"table {new.name!r}: {template.name} has no keys, so rows are known by their ids only"
        )
    elif own.keys and not table.keys:
        log.warning(
            f"table {new.name!r}: {source.name} has no keys, so each row takes the key that its id "
            f"has in {template.name}"
        )


def _filled(table: SourceTable, arrays: Mapping[str, RowReader]) -> SourceTable:
    """The template's table with these first rows, in its own dtypes."""
    readers, rounded = dict(table.readers), []
    for array, reader in arrays.items():
        own, what = readers[array], f"table {table.spec.name!r}: {array}"
        dtype, given = own.row_type.dtype, reader.row_type.dtype
        if given != dtype and given.itemsize >= dtype.itemsize:
            rounded.append(f"{array} from {given.name} to {dtype.name}")
        cast = cast_rows(reader, dtype, what, "Give the trainer a wider dtype.")
        readers[array] = cast if cast.rows == own.rows else ExtendedRows(cast, own)
    if rounded:
        log.warning(f"table {table.spec.name!r}: the template's dtype rounds {listed(rounded)}")
    return replace(table, readers=readers)
