from collections.abc import Iterator
from typing import Annotated

from embtool.cli.declarations import Declaration, Section, Sharing, source_if_set, together, usage
from embtool.cli.flags import PickFromSource, Reading, SourceArgument
from embtool.cli.output.listings import Listing, key_cell, key_file_lines
from embtool.cli.output.replies import Reply
from embtool.errors import BadInput
from embtool.ops.read.find.find import Found, find
from embtool.units import counted


def _sharing(source: str, changed: str | None, unchanged: str | None, spec: str | None) -> Sharing:
    return together([source, changed or "", unchanged or ""], small_files=[spec])


DECLARATION = Declaration(Section.READ, _sharing, watched_set=source_if_set)


def command(
    source: SourceArgument,
    pick: PickFromSource,
    run: Reading,
    as_json: bool,
    unhealthy: Annotated[bool, usage("--unhealthy", "Rows that verify objects to.")] = False,
    untrained: Annotated[bool, usage("--untrained", "Rows with their initial slots.")] = False,
    changed: Annotated[
        str | None, usage("--changed OTHER", "Rows that differ from another source's.")
    ] = None,
    unchanged: Annotated[str | None, usage("--unchanged OTHER", "Rows that do not.")] = None,
    largest: Annotated[bool, usage("--largest", "Rows with the largest norms.")] = False,
    near: Annotated[int | None, usage("--near ID", "Rows most like this one, by cosine.")] = None,
    near_key: Annotated[str | None, usage("--near-key K", "The same, for a key's row.")] = None,
    top: Annotated[
        int | None, usage("--top N", "The N highest scores (default 10 for the last three).")
    ] = None,
    only: Annotated[
        str | None, usage("--print WHAT", "Bare ids or keys, for lookup, reset and remap.")
    ] = None,
    atol: Annotated[float, usage("--atol X", "A change this small is none.")] = 0.0,
    rtol: Annotated[float, usage("--rtol X", "The same, relative to OTHER.")] = 0.0,
) -> Reply:
    """List the rows that answer a question.

    embtool find ads.emb --unhealthy
    embtool find ads.emb --changed ads.emb@41 --top 20
    embtool find words.vec --near-key king

    A line has the id, the key if there is one, and the score: the norm, the distance moved or the
    cosine similarity. With several tables, it starts with the table's name.
    """
    if as_json and only is not None:
        raise BadInput("stdout cannot take both --print and --json.")
    found = find(
        source,
        unhealthy=unhealthy,
        untrained=untrained,
        changed=changed,
        unchanged=unchanged,
        largest=largest,
        near=near,
        near_key=near_key,
        top=top,
        atol=atol,
        rtol=rtol,
        only=only,
        pick=pick,
        run=run,
    )
    if only == "ids":
        return Listing({}, (str(row["id"]) for row in found.tables[0]))
    if only == "keys":
        return Listing({}, key_file_lines(row["key"] or "" for row in found.tables[0]))
    tables = [{"name": it.name, "count": it.count, "rows": iter(it)} for it in found.tables]
    is_ranking = largest or near is not None or near_key is not None
    counts = [f"{table.name}: found {counted(table.count, 'row')}" for table in found.tables]
    return Listing({"tables": tables}, _lines(found), remarks=() if is_ranking else counts)


def _lines(found: Found) -> Iterator[str]:
    for table in found.tables:
        name = f"{table.name}\t" if len(found.tables) > 1 else ""
        for row in table:
            key = "" if row["key"] is None else f"{key_cell(row['key'])}\t"
            yield f"{name}{row['id']}\t{key}{row['score']:.6g}"
