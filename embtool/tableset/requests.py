"""Asking a set's store for many small things, which in a bucket each take a while and may fail."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from embtool.errors import EmbtoolError
from embtool.storage.interface import Location

FAILURES = (OSError, EmbtoolError)  # What a request can raise.
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def for_each(
    root: Location, request: Callable[[_Item], _Result], items: Iterable[_Item]
) -> list[_Result]:
    """Make a request for each item, as many at once as suits the store."""
    if root.store.costs.concurrency == 1:
        return list(map(request, items))
    with ThreadPoolExecutor(root.store.costs.concurrency) as pool:
        return list(pool.map(request, items))


def delete_all(root: Location, paths: Iterable[Location]) -> None:
    """Remove files of a set, and folders such as a journal. This never fails."""

    def delete(path: Location) -> None:
        if path.name.endswith(".h5"):
            path.delete_file()
        else:
            path.delete()

    for_each(root, delete, paths)
