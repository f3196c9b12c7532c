"""Hiding a store's latency behind threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from embtool.storage.interface import Costs

T = TypeVar("T")
R = TypeVar("R")


def concurrently(costs: Costs, call: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The result of `call` for each item. No thread outlives a failure.

    Each call has a pool of its own, so that nested calls cannot wait for each other.
    """
    if costs.concurrency == 1 or len(items := list(items)) < 2:
        return [call(item) for item in items]
    with ThreadPoolExecutor(costs.concurrency, "embtool") as pool:
        return list(pool.map(call, items))
