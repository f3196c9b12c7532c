import shlex
from collections.abc import Iterator
from typing import Annotated

from embtool.cli.declarations import Declaration, Section, together, usage
from embtool.cli.flags import CarriedOption, PickFromSource, Reading
from embtool.cli.output.carried import left_out_remarks
from embtool.cli.output.replies import Reply
from embtool.errors import listed
from embtool.ops.read.diff import Difference, diff
from embtool.tables.table import PARAMETERS
from embtool.units import counted

DECLARATION = Declaration(Section.READ, lambda a, b, spec: together([a, b], small_files=[spec]))


def command(
    a: Annotated[str, usage("A", "A source.")],
    b: Annotated[str, usage("B", "Another source.")],
    pick: PickFromSource,
    run: Reading,
    atol: Annotated[float, usage("--atol X", "Absolute tolerance.")] = 0.0,
    rtol: Annotated[float, usage("--rtol X", "Tolerance relative to B.")] = 0.0,
    no_slots: Annotated[bool, usage("--no-slots", "Compare the parameters only.")] = False,
    carried: CarriedOption = False,
) -> Reply:
    """Compare two sources by id. Exits 1 if they differ.

    embtool diff ads.emb@3 ads.emb
    embtool diff ads.emb ads.h5 --atol 1e-6
    """
    found = diff(
        a, b, pick=pick, atol=atol, rtol=rtol, slots=not no_slots, carried=carried, run=run
    )
    data = {
        "equal": found.equal,
        "rows_changed": found.rows_changed,
        "tables": [vars(table) for table in found.tables],
        "carried": [vars(array) for array in found.carried],
        "carried_left_out": found.carried_left_out,
    }
    remarks = left_out_remarks(found.carried_left_out, carried)
    if any(PARAMETERS in table.arrays for table in found.tables):
        words = shlex.join(["embtool", "find", a, "--changed", b, "--top", "10"])
        remarks.append(f"to list the rows that moved furthest: {words}")
    return Reply(data, _lines(found), exit_code=0 if found.equal else 1, remarks=remarks)


def _lines(found: Difference) -> Iterator[str]:
    for table in found.tables:
        yield from (f"{table.name}: {mismatch}" for mismatch in table.mismatches)
        if table.rows_changed:
            yield (
                f"{table.name}: {counted(table.rows_changed, 'row')} changed in "
                f"{listed(table.arrays)}, by up to {table.largest_difference:.6g}; "
                f"first ids: {listed(table.first_ids, 10)}"
            )
    for array in found.carried:
        yield from (f"carried array {array.name}: {mismatch}" for mismatch in array.mismatches)
        if array.rows_changed:
            yield f"carried array {array.name}: changed by up to {array.largest_difference:.6g}"
    yield "equal" if found.equal else "different"
