"""How a bucket publishes. It cannot rename, so files are written in place and marks come last."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence

from embtool.errors import Conflict, EmbtoolError, log
from embtool.storage import client, lease
from embtool.storage.interface import Info, Key, Store
from embtool.storage.staging import already_exists, appeared
from embtool.storage.uploads import BucketUpload


class OpenUploads:
    """The objects that this process is writing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._uploads: dict[Key, BucketUpload] = {}
        self.publications: list[InPlace] = []

    def begin(self, key: Key, size: int) -> BucketUpload:
        with self._lock:
            owner = next((item for item in self.publications if item.covers(key)), None)
            upload = BucketUpload(key, size, is_held=owner is not None and key in owner.marks)
            self._uploads[key] = upload
            if owner:
                owner.uploads[key] = upload
        return upload

    def _take(self, key: Key) -> BucketUpload | None:
        with self._lock:
            return self._uploads.pop(key, None)

    def complete(self, key: Key) -> str | None:
        upload = self._take(key)
        if upload is None or upload.is_held:
            return None
        upload.complete()
        return upload.tag

    def abandon(self, key: Key) -> None:
        if upload := self._take(key):
            upload.abandon()

    def keep(self, key: Key) -> None:
        self.abandon(key)
        for publication in self.publications:
            if publication.covers(key):
                publication.uploads.pop(key, None)
                publication.kept.add(key)


class InPlace:
    """Outputs that are published together.

    One object simply appears when it is complete. Several are written under a lease, since two
    writers would mix their files. A lease without the marks shows that a writer did not finish.
    """

    def __init__(
        self, store: Store, open_uploads: OpenUploads, keys: Sequence[Key], marks: Sequence[Key]
    ) -> None:
        self.marks = marks
        self.uploads: dict[Key, BucketUpload] = {}
        self.kept: set[Key] = set()
        self._store, self._open_uploads, self._keys = store, open_uploads, set(keys)
        self._first, self._name = keys[0], client.url_of(keys[0])
        self._is_one_object = list(keys) == list(marks) == [self._first]
        is_file = self._first in marks
        self._lease = lease.Lease(
            Key(f"{self._first}{lease.SUFFIX}") if is_file else self._first / lease.SUFFIX
        )

    def covers(self, key: Key) -> bool:
        return not self._keys.isdisjoint((key, *key.parents))

    def is_unfinished(self) -> bool:
        if self._is_one_object or not self._lease.exists():
            return False
        return not self.marks or client.head(self.marks[0]) is None

    def _present(self) -> dict[Key, Info]:
        if self._first not in self.marks:
            return {file: info for key in self._keys for file, info in self._store.walk(key)}
        if self._is_one_object:
            return {self._first: info} if (info := client.head(self._first)) else {}
        return {
            folder / name: info
            for folder in {key.parent for key in self._keys}
            for name, info in client.list_folder(folder).items()
            if folder / name in self._keys
        }

    @contextlib.contextmanager
    def publishing(self, force: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not self._is_one_object:
                stack.enter_context(self._lease.held(self._name, lease.LAPSE_SECONDS + 2))
            before = self._present()
            is_rerun = self._lease.was_abandoned and before.keys().isdisjoint(self.marks[:1])
            if before and not (force or is_rerun):
                raise already_exists(self._name)
            self._open_uploads.publications.append(self)
            try:
                self._unmark(before)
                yield
                self._publish(before, force)
            except BaseException:
                self._withdraw(before)
                raise
            finally:
                self._open_uploads.publications.remove(self)
                for key in list(self.uploads):
                    self._open_uploads.abandon(key)

    def _unmark(self, before: dict[Key, Info]) -> None:
        for mark in () if self._is_one_object else reversed(self.marks):
            if before.pop(mark, None):
                client.delete(mark)

    def _publish(self, before: dict[Key, Info], force: bool) -> None:
        client.together([item.complete for item in self.uploads.values() if not item.is_held])
        if not self._is_one_object and not self._lease.renew():
            raise Conflict(f"another command took over {self._name}. Run this one again.")
        if before:
            self._remove_replaced(before, force)
        for mark in self.marks:
            try:
                if mark in self.uploads:
                    self.uploads[mark].complete(if_absent=mark not in before)
            except FileExistsError:
                raise appeared(client.url_of(mark), force) from None

    def _remove_replaced(self, before: dict[Key, Info], force: bool) -> None:
        """Remove the rest of the old output, but nothing that anyone has written since."""
        now = self._present()
        if self._is_one_object and now not in (before, {}):
            raise appeared(self._name, force)
        unchanged = {key for key, info in before.items() if now.get(key) == info}
        old = unchanged - self.uploads.keys() - self.kept
        if old and not force:
            raise already_exists(client.url_of(min(old)))
        _delete(old)

    def _withdraw(self, before: dict[Key, Info]) -> None:
        """Remove the objects that this process added, unless they may be part of a whole."""
        for upload in self.uploads.values():
            upload.abandon()
        with contextlib.suppress(OSError, EmbtoolError):
            if self._is_one_object or (self.marks and client.head(self.marks[0])):
                return
            if self._lease.renew():
                _delete(self.uploads.keys() - before.keys())
                if self._present():
                    self._lease.leave()
                    log.warning(f"{self._name} is left unfinished. Run the command again.")


def _delete(keys: Iterable[Key]) -> None:
    client.together([functools.partial(client.delete, key) for key in keys])
