"""`update`: optimizer steps, all in one commit."""

import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NotRequired, TypedDict

from embtool.engine.run import DEFAULT_RUN, Run
from embtool.errors import BadInput, unknown
from embtool.ops.change.new_rows import Initializer, append_rows
from embtool.ops.read.keys import required_keys
from embtool.ops.read.matching import distinct_keys
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, picked_names, set_to_change
from embtool.rows.sorting.key_lists import KeyList
from embtool.storage.inputs import PathLike
from embtool.tableset import Commit, Draft
from embtool.units import MIB

if TYPE_CHECKING:
    from embtool.gradients.inputs import Gradients
    from embtool.gradients.keys import Vocabularies

_PIECES_PER_BUDGET = 16
_MOST_PIECE_BYTES = 32 * MIB
_UNKNOWN_KEYS = ("error", "add")


class Updated(TypedDict):
    tables: list[str]
    steps: int
    device: str
    gradient_rows: int
    keys_added: NotRequired[int]


def update(
    path: PathLike,
    gradients: "Gradients | Iterable[Gradients]",
    *,
    pick: PickLike = ALL,
    lr: float | None = None,
    settings: Mapping[str, object] | None = None,
    combiner: str | None = None,
    device: str = "auto",
    unknown_keys: str = "error",
    init: str = "normal",
    seed: int = 0,
    init_scale: float | str | None = None,
    run: Run = DEFAULT_RUN,
) -> Commit[Updated]:
    """Apply each table's optimizer to gradients: files, or mappings with a file's keys.

    Gradients of a repeated id are summed. `lr` and `settings` hold for this call only.
    `combiner` says how bags were pooled: `sum`, `mean` or `sqrtn`; by default, as each table
    records, else `sum`.

    Records may name rows by key. With `unknown_keys="add"`, a file's new keys get rows before its
    first step, as from `remap` with the same `init`, `seed` and `init_scale`.
    """
    pick = as_pick(pick)
    from embtool.gradients.bags import COMBINERS
    from embtool.gradients.inputs import read_inputs
    from embtool.gradients.keys import Vocabularies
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
    if unknown_keys not in _UNKNOWN_KEYS:
        raise unknown("--unknown-keys", unknown_keys, _UNKNOWN_KEYS)
    adds = unknown_keys == "add"
    if not adds and (init, seed, init_scale) != ("normal", 0, None):
        raise BadInput("--init, --init-scale and --seed need --unknown-keys add.")
    initializer = Initializer(init, seed, init_scale)

    def edit(draft: Draft) -> Updated:
        picked = picked_names(draft.specs.values(), pick, draft.root)
        executor = Executor(draft, overrides, device)
        piece_bytes = min(run.memory // _PIECES_PER_BUDGET, _MOST_PIECE_BYTES) // run.group.size
        keys = Vocabularies(functools.partial(_keys_of, draft), adds=adds)
        specs = draft.specs  # Gradients are read and routed by these, so they follow the growth.
        targets = GradientTargets(specs, picked, piece_bytes, combiner, run.group, keys=keys)
        router = Router(
            run.group,
            draft.layout,
            specs,
            is_lazy=lambda name: executor.profile(name).is_lazy,
            report=lambda bytes_read: run.report("updating", bytes_read, 0),
        )
        by_input = read_inputs(inputs, targets, pick.records, draft.depends_on)
        step_counts, keys_added = Counter[str](), 0
        # Steps wait to be taken together, but none may wait while its table grows.
        for steps in by_input if adds else [itertools.chain.from_iterable(by_input)]:
            if adds:
                steps = itertools.chain(list(itertools.islice(steps, 1)), steps)
                for name, count in _add_new_keys(draft, keys, initializer).items():
                    specs[name], keys_added = draft.spec(name), keys_added + count
                    executor.forget(name)
            step_counts += executor.run(router.steps(steps), run)
        draft.pool_deltas()
        draft.merge_pooled_deltas()
        details: Updated = {
            "tables": list(step_counts),
            "steps": max(step_counts.values(), default=0),
            "device": executor.device.platform,
            "gradient_rows": router.gradient_rows(),
        }
        if adds:
            details["keys_added"] = keys_added
        return details

    return set_to_change(path).commit(run, "update", edit)


def _keys_of(draft: Draft, name: str) -> KeyList:
    keys = required_keys(draft.table(name), draft.root)
    return distinct_keys(keys, f"{draft.root}: table {name!r}")


def _add_new_keys(draft: Draft, keys: "Vocabularies", initializer: Initializer) -> dict[str, int]:
    """Make rows for the keys that the chief has just met. Returns how many, by table."""
    added = keys.take_added()
    news = draft.run.group.from_chief(
        lambda: [(name, len(new), keys.of(name).digest) for name, new in added.items()]
    )
    if news:
        draft.pool_deltas()  # In a longer table, a row may have another owner.
    for name, count, digest in news:
        table = draft.table(name)
        fresh = initializer.rows(table, table.spec.rows + count, salt=digest)
        append_rows(draft, name, fresh, added.get(name))
    return {name: count for name, count, _ in news}
