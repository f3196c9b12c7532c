"""What a command answers, as JSON and as text."""

import contextlib
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from embtool.cli.output.json_text import json_pieces
from embtool.engine.plan import Plan
from embtool.layout.layout import Layout, layout_to_json
from embtool.tableset import Commit
from embtool.units import counted, format_size

if TYPE_CHECKING:
    from embtool.ops.move.add_tables import MovedTables
    from embtool.ops.move.dtypes import Rounding
    from embtool.ops.outputs import Written

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Reply:
    """A command's answer. With `--json` its `data` is printed, and otherwise its `lines`.

    A long list in `data` may be an iterator. `remarks` follow the lines, on stderr.
    """

    data: Mapping[str, object]
    lines: Iterable[str]
    exit_code: int = 0
    stdout_is_taken: bool = False
    remarks: Sequence[str] = ()

    def show(self, as_json: bool, warnings: Sequence[str] = ()) -> None:
        if as_json:
            data = {**self.data, "warnings": warnings} if warnings else dict(self.data)
            sys.stdout.writelines(itertools.chain(json_pieces(data), "\n"))
        else:
            self.write_lines()
        sys.stdout.flush()
        for remark in () if as_json else self.remarks:
            print_to_stderr(remark)

    def write_lines(self) -> None:
        out = sys.stderr if self.stdout_is_taken else sys.stdout
        for line in self.lines:
            print(escape_controls(line), file=out)


def print_to_stderr(message: str) -> None:
    with contextlib.suppress(OSError):  # Nobody reading stderr is no reason to stop the work.
        print(escape_controls(f"embtool: {message}"), file=sys.stderr)


def escape_controls(text: str) -> str:
    """Text from files may hold escape sequences, which a terminal would obey."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Lay out columns that `grep` and `awk` can take apart. Numbers are flush right."""
    body = list(rows)
    right = [
        any(isinstance(row[index], int | float) for row in body) for index in range(len(header))
    ]
    cells = [list(header), *([_cell(value) for value in row] for row in body)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if flush else cell.ljust(width)
            for cell, width, flush in zip(row, widths, right, strict=True)
        ).rstrip()
        for row in cells
    ]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}" if math.isfinite(value) else str(value)
    return "-" if value is None or value == "" else str(value)


def _dry_run_reply(data: Mapping[str, object], line: str, plan: Plan) -> Reply:
    cost = (
        f"Dry run: would write {format_size(plan.bytes)} in {counted(plan.files, 'file')}, "
        f"{counted(plan.blocks, 'block')}, with {format_size(plan.peak_memory)} of buffers."
    )
    lines = [line, cost]
    if plan.requests:
        lines.append(
            f"Moving the rows takes about {counted(plan.requests, 'request')}, and reads about "
            f"{format_size(plan.bytes_read)} from buckets."
        )
    if plan.temporary_bytes:
        lines.append(
            f"It takes two passes, through {format_size(plan.temporary_bytes)} of temporary "
            "objects. More --memory makes fewer requests."
        )
    if plan.requests or plan.scratch_bytes:
        lines.append(f"It needs up to {format_size(plan.scratch_bytes)} of local scratch.")
    return Reply({**data, "dry_run": True, "plan": vars(plan)}, lines)


def commit_reply(result: Commit, path: str, dry_run: bool, summary: Callable[[], str]) -> Reply:
    """`summary` says what was done. It is not called for a repeated key, which has no details."""
    data = {"version": result.version, "committed": result.committed, **result.details}
    if earlier := result.details.get("already_committed_as"):
        line = f"{path}: this key was committed as version {earlier}; nothing changed."
    elif dry_run:
        return _dry_run_reply(data, f"{path}: {summary()}", result.plan)
    elif result.committed:
        line = f"{path}@{result.version}: {summary()}"
    else:
        line = f"{path}: nothing to change; still version {result.version}."
    return Reply(data, [line])


def tables_in_layout(details: "MovedTables") -> str:
    return f"{named_tables(details['tables'])} in {Layout(**details['layout'])}"


def named_tables(names: Sequence[str]) -> str:
    return ", ".join(names) if 0 < len(names) <= 3 else counted(len(names), "table")


def written_reply(result: "Written") -> Reply:
    plan, layout = result.plan, result.layout
    data = {
        "path": str(result.path),
        "format": result.format,
        "tables": result.tables,
        "layout": layout and layout_to_json(layout),
        "written": result.written,
        "files": plan.files,
        "bytes": plan.bytes,
        **result.details,
    }
    what = f"{named_tables(result.tables)} as {result.format}" + (f" in {layout}" if layout else "")
    if not result.written:
        return _dry_run_reply(data, f"{result.path}: {what}", plan)
    lines = [f"{result.path}: wrote {what}, {format_size(plan.bytes)}"]
    if "conversion" in result.details:
        lines += _rounding_lines(result.details["conversion"])
    return Reply(data, lines, stdout_is_taken=str(result.path) == "-")


def _rounding_lines(rounding: "Rounding") -> list[str]:
    return [
        f"{item['name']}: error of {rounding['dtype']}: at most {item['max_abs_error']:.3g}, "
        f"rms {item['rms_error']:.3g} ({item['relative_error']:.3%} of the values' rms)"
        for item in rounding["tables"]
    ]
