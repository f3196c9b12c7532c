"""The store for gs:// and s3://. `client` says what its keys look like."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

from embtool.errors import EmbtoolError
from embtool.storage import client, lease
from embtool.storage.blobs import Blob, Costs, Upload
from embtool.storage.in_place import InPlace, OpenUploads
from embtool.storage.interface import Info, Key, Pieces, Store
from embtool.storage.traffic import TRAFFIC
from embtool.storage.uploads import PART_BYTES
from embtool.units import KIB, MIB

_REQUEST_BYTES = 8 * MIB
_START_BYTES = 64 * KIB
_FEW_FILES = 32
_COSTS = Costs(256 * KIB, _REQUEST_BYTES, concurrency=16, part_bytes=PART_BYTES)
_Extent = tuple[int, int, int]  # An offset in the object, a size, and an offset in the output.


class BucketBlob(Blob):
    costs = _COSTS

    def __init__(self, key: Key, size: int, tag: str | None) -> None:
        self.name, self.size = client.url_of(key), size
        self._key, self._tag = key, tag

    def read_extents(self, offsets: Iterable[int], sizes: Iterable[int], out: memoryview) -> None:
        requests = _merged(offsets, sizes, self.costs.gap_bytes)
        client.together([functools.partial(self._fetch, extents, out) for extents in requests])

    def _fetch(self, extents: Sequence[_Extent], out: memoryview) -> None:
        start, stop = extents[0][0], max(offset + size for offset, size, _ in extents)
        if self._tag and stop <= _START_BYTES:
            data = _start_of(self._key, self._tag)[start:stop]
        else:
            data = client.get(self._key, (start, stop), self._tag)
        if len(data) < stop - start:
            raise self.cut_short()
        for offset, size, place in extents:
            out[place : place + size] = data[offset - start : offset - start + size]
        TRAFFIC.count(read=len(data))


@functools.lru_cache(maxsize=128)
def _start_of(key: Key, tag: str) -> memoryview:
    """A header is read many times: to tell the format, to parse it, and with the first rows."""
    return client.get(key, (0, _START_BYTES), tag)


def _merged(offsets: Iterable[int], sizes: Iterable[int], gap: int) -> list[list[_Extent]]:
    """The extents of each request: those less than a gap apart, up to `_REQUEST_BYTES` in all."""
    extents, place = [], 0
    for offset, size in zip(map(int, offsets), map(int, sizes), strict=True):
        for start in range(0, size, _REQUEST_BYTES):
            extents.append((offset + start, min(_REQUEST_BYTES, size - start), place + start))
        place += size
    requests: list[list[_Extent]] = []
    first = end = 0
    for extent in sorted(extents):
        offset, size, _ = extent
        if not requests or offset > end + gap or offset + size > first + _REQUEST_BYTES:
            requests.append([])
            first = end = offset
        requests[-1].append(extent)
        end = max(end, offset + size)
    return requests


def _is_object(key: Key) -> bool:
    return len(key.parts) > 2


def _is_in_a_bucket(key: Key) -> bool:
    return len(key.parts) >= 2


class BucketStore(Store):
    """Leases are the store's own business, and no listing shows them."""

    costs = _COSTS
    is_remote = True

    def __init__(self) -> None:
        self._uploads = OpenUploads()

    def describe(self, key: Key) -> str:
        return client.url_of(key)

    def stat(self, key: Key) -> Info | None:
        if _is_object(key) and (info := client.head(key)):
            return info
        if not _is_in_a_bucket(key):
            return None
        is_folder = any(
            not found.name.endswith(lease.SUFFIX) for found, _ in client.list_under(key)
        )
        return Info("folder") if is_folder or not _is_object(key) else None

    def stat_files(self, keys: Sequence[Key]) -> list[Info | None]:
        """Where a folder holds many of them, one listing costs less than a request for each."""
        counts = Counter(key.parent for key in keys)
        listed = {folder: self.entries(folder) for folder in counts if counts[folder] > _FEW_FILES}

        def look(key: Key) -> Info | None:
            return listed[key.parent].get(key.name) if key.parent in listed else client.head(key)

        return client.together([functools.partial(look, key) for key in keys])

    def entries(self, key: Key) -> dict[str, Info]:
        """What `names` lists, each with what `stat` would give."""
        found = client.list_folder(key) if _is_in_a_bucket(key) else {}
        return {name: found[name] for name in sorted(found) if not name.endswith(lease.SUFFIX)}

    def names(self, key: Key) -> list[str]:
        return list(self.entries(key))

    def walk_after(self, key: Key, after: str) -> Iterator[tuple[Key, Info]]:
        for file, info in client.list_under(key, key / after):
            if file.relative_to(key).parts[0] > after and not file.name.endswith(lease.SUFFIX):
                yield file, info

    def names_after(self, key: Key, after: str) -> list[str]:
        return sorted({file.relative_to(key).parts[0] for file, _ in self.walk_after(key, after)})

    def walk(self, key: Key) -> Iterator[tuple[Key, Info]]:
        listed = client.list_under(key)
        found = {file: info for file, info in listed if not file.name.endswith(lease.SUFFIX)}
        if not found and _is_object(key) and (info := client.head(key)):
            yield key, info
        # The empty objects that some tools store for folders are no files.
        folders = {key, *(folder for file in found for folder in file.parents)}
        for file in sorted(file for file in found if found[file].size or file not in folders):
            yield file, found[file]

    def open(self, key: Key, size: int, tag: str | None) -> Blob:
        return BucketBlob(key, size, tag)

    def get(self, key: Key, most: int | None) -> bytes:
        return bytes(client.get(key, (0, most) if most else None)[:most])

    def create(self, key: Key, size: int, pieces: Pieces) -> Upload:
        upload = self._uploads.begin(key, size)
        for offset, data in pieces:
            upload.write(offset, data)
        return upload

    def sync(self, key: Key) -> str | None:
        return self._uploads.complete(key)

    def put(self, key: Key, data: bytes, *, if_absent: bool) -> None:
        client.put(key, data, "create" if if_absent else "overwrite")

    def copy(self, source: Key, key: Key) -> None:
        client.copy(source, key)

    def delete(self, key: Key) -> None:
        self._uploads.abandon(key)
        with contextlib.suppress(OSError, EmbtoolError):
            files = [file for file, _ in self.walk(key)]
            client.together([functools.partial(client.delete, file) for file in files])

    def delete_file(self, key: Key) -> None:
        self._uploads.abandon(key)
        with contextlib.suppress(OSError, EmbtoolError):
            client.delete(key)

    def lock(self, key: Key, wait: float) -> AbstractContextManager[None]:
        return lease.Lease(key / lease.SUFFIX).held(client.url_of(key), wait)

    def is_locked(self, key: Key) -> bool:
        return lease.Lease(key / lease.SUFFIX).is_held()

    def staging(self, key: Key, token: str) -> Key:
        return key

    def publishing(
        self, keys: Sequence[Key], token: str, force: bool, marks: Sequence[Key]
    ) -> AbstractContextManager[None]:
        return InPlace(self, self._uploads, keys, marks).publishing(force)

    def is_unfinished(self, keys: Sequence[Key], marks: Sequence[Key]) -> bool:
        return InPlace(self, self._uploads, keys, marks).is_unfinished()

    def check_space(self, key: Key, needed: int) -> None:
        """There is always room, but a huge object needs larger parts."""
        self._uploads.estimates[key] = needed

    def keep(self, key: Key) -> None:
        self._uploads.keep(key)


BUCKETS = BucketStore()
