"""Threads that hide a store's latency, or work ahead of whoever reads a stream."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from embtool.storage.blobs import Costs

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


def map_ahead(
    call: Callable[[T], R],
    items: Iterable[T],
    threads: int,
    share: Callable[[T], float] = lambda _: 0,
    pool: Executor | None = None,
) -> Generator[R, None, None]:
    """Like `map`, but threads work on the next items meanwhile. Errors come in the same order.

    share: how much of the memory for working ahead an item takes. At 1, no more are started.
    pool: threads that the caller keeps. Either way, no call is running once this is closed.
    """
    started: deque[tuple[Future[R], float]] = deque()
    items, failure = iter(items), None

    def oldest() -> R:
        wait([started[0][0]])  # It stays listed until it has ended, in case of an interrupt.
        return started.popleft()[0].result()

    with contextlib.ExitStack() as stack:
        pool = pool or stack.enter_context(ThreadPoolExecutor(threads, "embtool"))
        stack.callback(lambda: wait([future for future, _ in started]))
        while True:
            try:
                item = next(items)
            except StopIteration:
                break
            except Exception as error:  # An earlier item may have an error of its own.
                failure = error
                break
            taken = share(item)
            started.append((pool.submit(call, item), taken))
            while len(started) > threads or sum(part for _, part in started) >= 1:
                yield oldest()
        while started:
            yield oldest()
    if failure:
        raise failure
