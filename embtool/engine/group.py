"""The processes that share a job. One process is a group of one."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from embtool.errors import BadInput
from embtool.units import ceil_div

T = TypeVar("T")
NO_BYTES = np.empty(0, np.uint8)  # The parcel for a process that gets nothing.


class Group:
    """A group of one process. `embtool.cluster` has the subclass for several.

    Every process must make the same calls in the same order. The last `servers` are `ps`.
    """

    rank = 0
    size = 1
    servers = 0

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def exchange(self, parcels: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Send `parcels[i]`, an array of bytes, to process i. Returns what each sent here."""
        return list(parcels)

    def collect(self, value: object) -> list[Any]:
        """Every process's value, by rank. It travels as JSON, so a tuple arrives as a list."""
        parcel = np.frombuffer(json.dumps(value).encode(), np.uint8)
        return [json.loads(got.tobytes()) for got in self.exchange([parcel] * self.size)]

    def barrier(self) -> None:
        self.collect(None)

    @contextlib.contextmanager
    def working(self) -> Iterator[Callable[[], None]]:
        """Around long work without an exchange, so that the others keep waiting at the next one.

        It gives a function that raises the error of any process that has failed meanwhile.
        """
        yield lambda: None

    def from_chief(self, compute: Callable[[], T]) -> T:
        """Run `compute` on the chief alone, and give everyone its JSON result."""
        result: T | None = None
        if self.is_chief:
            with self.working():
                result = compute()
        return self.collect(result)[0]

    def agree(self, what: str, value: object) -> None:
        """Refuse to go on unless every process has the same JSON value."""
        values = self.collect(value)
        for rank, other in enumerate(values):
            if other != values[0]:
                raise BadInput(
                    f"the processes disagree on the {what}: process 0 has {values[0]}, "
                    f"but process {rank} has {other}."
                )

    def fail(self, error: BaseException) -> bool:
        """Tell the others of an error. True once all are known to have stopped their work."""
        return True

    def share(self, count: int, rank: int | None = None) -> range:
        """Which of `count` things a process owns: by default, this one."""
        rank = self.rank if rank is None else rank
        return range(ceil_div(count * rank, self.size), ceil_div(count * (rank + 1), self.size))


ALONE = Group()
