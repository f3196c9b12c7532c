from collections.abc import Iterator
from typing import Annotated

from embtool.cli.declarations import Declaration, Section, together, usage
from embtool.cli.flags import PickFromSource, Reading
from embtool.cli.output.replies import Reply
from embtool.errors import listed
from embtool.ops.read.diff import Difference, diff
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
) -> Reply:
    """Compare two sources by id. Exits 1 if they differ.

    embtool diff ads.emb@3 ads.emb
    embtool diff ads.emb ads.h5 --atol 1e-6
    """
    found = diff(a, b, pick=pick, atol=atol, rtol=rtol, slots=not no_slots, run=run)
    data = {
        "equal": found.equal,
        "rows_changed": found.rows_changed,
        "tables": [vars(table) for table in found.tables],
    }
    return Reply(data, _lines(found), exit_code=0 if found.equal else 1)


def _lines(found: Difference) -> Iterator[str]:
    for table in found.tables:
        yield from (f"{table.name}: {mismatch}" for mismatch in table.mismatches)
        if table.rows_changed:
            yield (
                f"{table.name}: {counted(table.rows_changed, 'row')} changed in "
                f"{listed(table.arrays)}, by up to {table.largest_difference:.6g}; "
                f"first ids: {listed(table.first_ids, 10)}"
            )
    yield "equal" if found.equal else "different"
