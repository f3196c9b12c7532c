"""What a command answers, as JSON and as text."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TextIO

from embtool.engine.plan import Plan
from embtool.layout.layout import Layout, layout_to_json
from embtool.units import counted, format_size

if TYPE_CHECKING:
    from embtool.ops.outputs import Written
    from embtool.tableset import Commit

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Reply:
    """`data` is printed under `--json`, and otherwise `lines`.

    For more JSON than fits in memory, `write_json` writes it instead. It is given the list of
    warnings, which may grow while it works.
    """

    data: Mapping[str, object]
    lines: Iterable[str]
    exit_code: int = 0
    stdout_is_taken: bool = False
    write_json: Callable[[TextIO, Sequence[str]], None] | None = None

    def show(self, as_json: bool, warnings: Sequence[str] = ()) -> None:
        if not as_json:
            for line in self.lines:
                print(
                    escape_controls(line), file=sys.stderr if self.stdout_is_taken else sys.stdout
                )
        elif self.write_json:
            self.write_json(sys.stdout, warnings)
        else:
            print(to_json({**self.data, **({"warnings": warnings} if warnings else {})}))
        sys.stdout.flush()


def escape_controls(text: str) -> str:
    """Text from files may hold escape sequences, which a terminal would obey."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def to_json(value: object) -> str:
    """JSON has no NaN or infinity, so they become the strings that `float()` reads back."""
    return json.dumps(_with_finite_numbers(value), allow_nan=False)


def _with_finite_numbers(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_finite_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_finite_numbers(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned columns that `grep` and `awk` can take apart. Numbers are flush right."""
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


def _plan_line(plan: Plan) -> str:
    return (
        f"Dry run: would write {format_size(plan.bytes)} in {counted(plan.files, 'file')}, "
        f"{counted(plan.blocks, 'block')}, with {format_size(plan.peak_memory)} of buffers."
    )


def commit_reply(result: "Commit", path: str, dry_run: bool, summary: Callable[[], str]) -> Reply:
    """`summary` says what was done, from `result.details`. A repeated key has none."""
    data = {"version": result.version, "committed": result.committed, **result.details}
    if "already_committed_as" in result.details:
        earlier = result.details["already_committed_as"]
        return Reply(
            data, [f"{path}: this key was committed as version {earlier}; nothing changed."]
        )
    if dry_run:
        lines = [f"{path}: {summary()}", _plan_line(result.plan)]
        return Reply({**data, "dry_run": True, "plan": vars(result.plan)}, lines)
    if not result.committed:
        return Reply(data, [f"{path}: nothing to change; still version {result.version}."])
    return Reply(data, [f"{path}@{result.version}: {summary()}"])


def tables_in_layout(result: "Commit") -> str:
    details = result.details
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
        lines = [f"{result.path}: {what}", _plan_line(plan)]
        return Reply({**data, "dry_run": True, "plan": vars(plan)}, lines)
    line = f"{result.path}: wrote {what}, {format_size(plan.bytes)}"
    lines = [line, *_conversion_lines(result)]
    return Reply(data, lines, stdout_is_taken=str(result.path) == "-")


def _conversion_lines(result: "Written") -> list[str]:
    if (conversion := result.details.get("conversion")) is None:
        return []
    return [
        f"{item['name']}: error of {conversion['dtype']}: at most {item['max_abs_error']:.3g}, "
        f"rms {item['rms_error']:.3g} ({item['relative_error']:.3%} of the values' rms)"
        for item in conversion["tables"]
    ]
