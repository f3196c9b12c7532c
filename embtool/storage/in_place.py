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
        self.estimates: dict[Key, int] = {}

    def begin(self, key: Key, size: int) -> BucketUpload:
        with self._lock:
            upload = self._uploads[key] = BucketUpload(key, size, self.estimates.pop(key, 0))
            for publication in self.publications:
                publication.adopt(upload)
        return upload

    def _take(self, key: Key) -> BucketUpload | None:
        with self._lock:
            return self._uploads.pop(key, None)

    def complete(self, key: Key) -> str | None:
        upload = self._uploads.get(key)
        if upload is None or upload.is_held:
            return None
        upload.complete()
        self._take(key)  # Only now, so that a failed one fails again.
        return upload.tag

    def abandon(self, key: Key) -> None:
        if upload := self._take(key):
            upload.abandon()

    def keep(self, key: Key) -> None:
        self.abandon(key)
        for publication in self.publications:
            publication.keep(key)


class InPlace:
    """Outputs that are published together.

    One object simply appears when it is complete. Several are written under a lease, since two
    writers would mix their files. A lease without the marks shows that a writer did not finish.
    """

    def __init__(
        self, store: Store, open_uploads: OpenUploads, keys: Sequence[Key], marks: Sequence[Key]
    ) -> None:
        self._store, self._open_uploads = store, open_uploads
        self._keys, self._marks = set(keys), marks
        # A folder counts as finished only after those inside it, such as a step's items.
        self._marks_in_turn = sorted(marks, key=lambda mark: -len(mark.parts))
        self._first, self._name = keys[0], client.url_of(keys[0])
        self._is_folder = self._first not in marks
        self._is_one_object = len(keys) == 1 and not self._is_folder
        self._lease = lease.Lease(
            self._first / lease.SUFFIX if self._is_folder else Key(f"{self._first}{lease.SUFFIX}")
        )
        self._before: dict[Key, Info] = {}
        self._uploads: dict[Key, BucketUpload] = {}
        self._kept: set[Key] = set()

    def adopt(self, upload: BucketUpload) -> None:
        """Publish an upload, if it belongs to these outputs."""
        key = upload.key
        if not self._keys.isdisjoint((key, *key.parents)):
            upload.is_held, upload.if_absent = key in self._marks, key not in self._before
            self._uploads[key] = upload

    def keep(self, key: Key) -> None:
        self._uploads.pop(key, None)
        self._kept.add(key)

    def is_unfinished(self) -> bool:
        if self._is_one_object or not self._lease.exists():
            return False
        return not self._marks or client.head(self._marks[0]) is None

    def _present(self) -> dict[Key, Info]:
        if self._is_folder:
            return {file: info for key in self._keys for file, info in self._store.walk(key)}
        keys = sorted(self._keys)
        found = zip(keys, self._store.stat_files(keys), strict=True)
        return {key: info for key, info in found if info}

    @contextlib.contextmanager
    def publishing(self, force: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not self._is_one_object:
                stack.enter_context(self._lease.held(self._name, lease.LAPSE_SECONDS + 2))
            self._before = self._present()
            is_marked = not self._before.keys().isdisjoint(self._marks[:1])
            if self._before and not force and (is_marked or not self._lease.was_abandoned):
                raise already_exists(self._name)
            self._open_uploads.publications.append(self)
            try:
                self._unmark()
                yield
                self._publish(force)
            except BaseException:
                self._withdraw()
                raise
            finally:
                self._open_uploads.publications.remove(self)
                for key in list(self._uploads):
                    self._open_uploads.abandon(key)

    def _unmark(self) -> None:
        """A file with a folder's own name goes too, since it would hide the folder."""
        for mark in () if self._is_one_object else (*reversed(self._marks_in_turn), self._first):
            if self._before.pop(mark, None):
                client.delete(mark)

    def _publish(self, force: bool) -> None:
        client.together([item.complete for item in self._uploads.values() if not item.is_held])
        if not self._is_one_object and not self._lease.renew():
            raise Conflict(f"another command took over {self._name}. Run this one again.")
        if self._before:
            self._remove_replaced(force)
        for mark in self._marks_in_turn:
            if mark in self._uploads:
                self._uploads[mark].complete()

    def _remove_replaced(self, force: bool) -> None:
        """Remove the rest of the old output, but nothing that anyone has written since."""
        now = self._present()
        if self._is_one_object and now not in (self._before, {}):
            raise appeared(self._name, force)
        unchanged = {key for key, info in self._before.items() if now.get(key) == info}
        old = unchanged - self._uploads.keys() - self._kept
        if old and not force:
            raise already_exists(client.url_of(min(old)))
        _delete(old)

    def _withdraw(self) -> None:
        """Remove the objects that this process added, unless they may be part of a whole."""
        for upload in self._uploads.values():
            upload.abandon()
        if self._is_one_object:
            return
        with contextlib.suppress(OSError, EmbtoolError):
            is_clear = False
            try:
                is_clear = self._remove_added()
            finally:
                if not is_clear:
                    self._lease.leave()
                    log.warning(f"{self._name} is left unfinished. Run the command again.")

    def _remove_added(self) -> bool:
        """Whether that leaves nothing unfinished."""
        now = self._present()
        if not now.keys().isdisjoint(self._marks[:1]) or not self._lease.renew():
            return True
        added = {
            key
            for key, info in now.items()
            if key not in self._before and key in self._uploads
            if self._uploads[key].tag == info.tag
        }
        _delete(added)
        return now.keys() == added


def _delete(keys: Iterable[Key]) -> None:
    client.together([functools.partial(client.delete, key) for key in keys])
