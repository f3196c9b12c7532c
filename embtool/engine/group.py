"""The processes that share a job. One process is a group of one."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class Group:
    """A process alone. `embtool.cluster` has the group of several.

    Every process must make the same calls in the same order.
    """

    rank = 0
    size = 1

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def exchange(self, parcels: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Send `parcels[i]`, an array of bytes, to process i. Returns what each sent here."""
        return list(parcels)

    def collect(self, value: Any) -> list[Any]:
        """Every process's JSON value, by rank."""
        parcel = np.frombuffer(json.dumps(value).encode(), np.uint8)
        return [json.loads(got.tobytes()) for got in self.exchange([parcel] * self.size)]

    def barrier(self) -> None:
        self.collect(None)

    def from_chief(self, compute: Callable[[], T]) -> T:
        """Run `compute` on the chief alone, and give everyone its JSON result."""
        return self.collect(compute() if self.is_chief else None)[0]

    def share(self, count: int, rank: int | None = None) -> range:
        """Which of `count` things a process owns: by default, this one."""
        rank = self.rank if rank is None else rank
        return range(-(-count * rank // self.size), -(-count * (rank + 1) // self.size))


ALONE = Group()
