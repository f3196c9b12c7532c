"""`update`: optimizer steps, all in one commit."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypedDict

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.errors import BadInput, unknown
from embtool.ops.sources import ALL, Pick, picked_names, set_to_change
from embtool.storage.inputs import PathLike
from embtool.tableset import Commit, Draft
from embtool.units import MIB

if TYPE_CHECKING:
    from embtool.gradients.inputs import Gradients

_PIECES_PER_BUDGET = 16
_MOST_PIECE_BYTES = 32 * MIB


class Updated(TypedDict):
    tables: list[str]
    steps: int
    device: str
    gradient_rows: int


def update(
    path: PathLike,
    gradients: "Gradients | Iterable[Gradients]",
    *,
    pick: Pick = ALL,
    lr: float | None = None,
    settings: Mapping[str, object] | None = None,
    combiner: str | None = None,
    device: str = "auto",
    run: Run = DEFAULT_RUN,
) -> Commit[Updated]:
    """Apply each table's optimizer to gradients: files, or mappings with a file's keys.

    Gradients of a repeated id are summed. `lr` and `settings` hold for this call only.
    `combiner` says how bags were pooled: `sum`, `mean` or `sqrtn`; by default, as each table
    records, else `sum`.
    """
    from embtool.gradients.bags import COMBINERS
    from embtool.gradients.inputs import read_steps
    from embtool.gradients.steps import GradientTargets
    from embtool.stepping.executor import Executor
    from embtool.stepping.routing import Router

    inputs = [gradients] if isinstance(gradients, str | os.PathLike | Mapping) else gradients
    overrides = dict(settings or {})
    if lr is not None and overrides.setdefault("lr", lr) is not lr:
        raise BadInput("give the learning rate once: --lr, or --set lr=X.")
    if "combiner" in overrides:
        if combiner is not None:
            raise BadInput("give the combiner once: --combiner, or --set combiner=C.")
        combiner = str(overrides.pop("combiner"))
    if combiner is not None and combiner not in COMBINERS:
        raise unknown("combiner", combiner, COMBINERS)

    def edit(draft: Draft) -> Updated:
        picked = picked_names(draft.specs.values(), pick, draft.root)
        executor = Executor(draft, overrides, device)
        piece_bytes = min(run.memory // _PIECES_PER_BUDGET, _MOST_PIECE_BYTES)
        targets = GradientTargets(
            draft.specs, picked, piece_bytes // run.group.size, combiner, run.group
        )
        router = Router(
            run.group,
            draft.layout,
            draft.specs.values(),
            is_lazy=lambda name: executor.profile(name).is_lazy,
            report=lambda bytes_read: run.report("updating", bytes_read, 0),
        )
        steps = read_steps(inputs, targets, pick.records, draft.depends_on)
        step_counts = executor.run(router.steps(steps), run.memory)
        draft.pool_deltas()
        draft.merge_pooled_deltas()
        return {
            "tables": list(step_counts),
            "steps": max(step_counts.values(), default=0),
            "device": executor.device.platform,
            "gradient_rows": router.gradient_rows(),
        }

    return set_to_change(path).commit(run, "update", edit)
