"""`create`: new tables with seeded rows."""

from collections.abc import Mapping, Sequence

from embtool.core.errors import BadInput
from embtool.core.tables import PARAMETERS, parse_shape
from embtool.core.target import KEEP_LAYOUT, Target
from embtool.engine.initializers import initial_rows
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Source, SourceTable, by_name
from embtool.ops.admit import admit
from embtool.ops.sets import set_root
from embtool.ops.settings import configured
from embtool.ops.sources import PathLike
from embtool.tableset.commit import Commit, commit


def create(
    path: PathLike,
    tables: str | Sequence[str],
    *,
    optimizer: str | None = None,
    settings: Mapping[str, object] | None = None,
    init: str = "normal",
    seed: int = 0,
    dtype: str = "float32",
    target: Target = KEEP_LAYOUT,
    run: Run = DEFAULT_RUN,
) -> Commit:
    """Add tables, each given as `NAME:ROWS:DIM`, to the set at `path`, making it if need be.

    A seed gives a table of the same name the same rows in any layout.
    """
    root = set_root(path)
    specs = [parse_shape(text, dtype) for text in ([tables] if isinstance(tables, str) else tables)]
    new = by_name(
        configured(
            SourceTable(spec, {PARAMETERS: initial_rows(spec, init, seed)}),
            optimizer,
            settings or {},
        )
        for spec in specs
    )
    if not specs or len(new) < len(specs):
        raise BadInput("create needs one or more tables, each with a name of its own.")
    source = Source("the new tables", "new", (), new)
    return commit(root, run, "create", lambda draft: admit(draft, [source], target, False), True)
