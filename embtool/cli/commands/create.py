from typing import Annotated

from embtool.cli.declarations import Declaration, Section, Sharing, set_argument, usage
from embtool.cli.flags import (
    Committing,
    LayoutFlags,
    OptimizerOption,
    SetArgument,
    SettingsOption,
    pairs,
)
from embtool.cli.output.replies import Reply, commit_reply, tables_in_layout
from embtool.ops.move.create import create

DECLARATION = Declaration(Section.MOVE, lambda: Sharing.TOGETHER, watched_set=set_argument)


def command(
    path: SetArgument,
    shapes: Annotated[list[str], usage("NAME:ROWS:DIM...", "The new tables.")],
    target: LayoutFlags,
    run: Committing,
    optimizer: OptimizerOption = None,
    settings: SettingsOption = None,
    init: Annotated[str, usage("--init HOW", "normal, uniform or zeros.")] = "normal",
    seed: Annotated[int, usage("--seed N", "The same rows in any layout.")] = 0,
    init_scale: Annotated[
        float | None, usage("--init-scale X", "Their spread (default: 1/sqrt(dim)).")
    ] = None,
    dtype: Annotated[str, usage("--dtype T", "Or bfloat16, float16, float64.")] = "float32",
) -> Reply:
    """Make new tables with seeded rows.

    embtool create ads.emb ads:1000000:64 --optimizer rmsprop --shards 8
    """
    result = create(
        path,
        shapes,
        optimizer=optimizer,
        settings=pairs(settings, "--set"),
        init=init,
        seed=seed,
        init_scale=init_scale,
        dtype=dtype,
        target=target,
        run=run,
    )
    done = result.details
    return commit_reply(result, path, run.dry_run, lambda: f"created {tables_in_layout(done)}")
