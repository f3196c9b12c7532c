"""`create`: new tables with seeded rows."""

from collections.abc import Mapping, Sequence

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source, SourceTable, by_name
from embtool.errors import BadInput
from embtool.layout.target import KEEP_LAYOUT
from embtool.ops.move.add_tables import MovedTables, add_tables
from embtool.ops.settings import configured, with_config_read
from embtool.ops.shorthands import TargetLike, as_target
from embtool.ops.sources import as_list, set_to_change
from embtool.rows.initializers import initial_rows
from embtool.storage.inputs import PathLike
from embtool.tables.table import PARAMETERS, parse_shape
from embtool.tableset import Commit, Draft


def create(
    path: PathLike,
    tables: str | Sequence[str],
    *,
    optimizer: str | None = None,
    settings: Mapping[str, object] | None = None,
    init: str = "normal",
    seed: int = 0,
    init_scale: float | None = None,
    dtype: str = "float32",
    target: TargetLike = KEEP_LAYOUT,
    run: Run = DEFAULT_RUN,
) -> Commit[MovedTables]:
    """Add tables, each given as `NAME:ROWS:DIM`, to the set at `path`, making it if need be.

    A seed gives a table of the same name the same rows in any layout. `init_scale` is their
    spread, by default `1/sqrt(dim)`.
    """
    target = as_target(target)
    table_set = set_to_change(path)
    specs = [parse_shape(text, dtype) for text in as_list(tables)]
    if not specs or len({spec.name for spec in specs}) < len(specs):
        raise BadInput("create needs one or more tables, each with a name of its own.")
    given = with_config_read(settings or {})
    seeded = (
        SourceTable(spec, {PARAMETERS: initial_rows(spec, init, seed, init_scale)})
        for spec in specs
    )
    new = by_name(configured(table, optimizer, given) for table in seeded)
    source = Source("the new tables", "new", (), new)

    def edit(draft: Draft) -> MovedTables:
        return add_tables(draft, [source], target, replacing=False)

    return table_set.commit(run, "create", edit, create=True)
