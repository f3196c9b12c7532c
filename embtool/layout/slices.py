"""The slice and batch size that FDO figures hold for, and estimates for another."""

from collections.abc import Iterable
from dataclasses import dataclass

from embtool.layout.layout import Layout, Limits


@dataclass(frozen=True)
class Slice:
    """A slice's SparseCores, running one global batch size. None means that it is not known."""

    topology: str | None
    shards: int
    sparsecores_per_device: int | None
    batch_size: int | None

    @property
    def name(self) -> str:
        return self.topology or f"{self.shards} SparseCores"

    def is_on(self, layout: Layout) -> bool:
        """Whether the layout has this hardware: by name if both have one, else by SparseCores."""
        if self.shards != layout.shards:
            return False
        if self.topology and layout.topology:
            return self.topology == layout.topology
        ours, theirs = self.sparsecores_per_device, layout.sparsecores_per_device
        return ours is None or theirs is None or ours == theirs

    def holds_for(self, layout: Layout) -> bool:
        """Whether the layout has this hardware, and this batch size if it has any."""
        return self.is_on(layout) and layout.batch_size in (None, self.batch_size)


def estimate(parts: Iterable[Limits], layout: Layout) -> Limits:
    """Estimate the limits on `layout` of a stack made of stacks with these limits.

    Each part is scaled up, never down, and a partition holds at most what theirs held together.
    """
    scaled = [part.scaled_to(layout.shards, layout.batch_size) for part in parts]
    ids, uniques = sum(part.max_ids for part in scaled), sum(part.max_uniques for part in scaled)
    return Limits(ids, uniques, layout.shards, layout.batch_size, estimated=True)
