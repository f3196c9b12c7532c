"""The short forms that public functions take for `pick` and `target`."""

from collections.abc import Sequence

from embtool.errors import BadInput
from embtool.layout.target import KEEP_LAYOUT, Target
from embtool.ops.sources import Pick

PickLike = Pick | str | Sequence[str]
TargetLike = Target | str | None


def as_pick(pick: PickLike) -> Pick:
    """A table's name, or a list of names, stands for a `Pick` of those tables."""
    if isinstance(pick, Pick):
        return pick
    # An empty list would pick every table, which a caller who filtered names does not expect.
    if isinstance(pick, Sequence) and pick and all(isinstance(name, str) for name in pick):
        return Pick(tables=pick)
    raise BadInput(f"pick takes a Pick, a table's name or a list of names, not {pick!r}.")


def as_target(target: TargetLike) -> Target:
    """A topology's name stands for a `Target` with that topology, and None asks for nothing."""
    if target is None:
        return KEEP_LAYOUT
    if isinstance(target, Target):
        return target
    if isinstance(target, str):
        return Target(topology=target)
    raise BadInput(f"target takes a Target or a topology such as 'v6e-16', not {target!r}.")
