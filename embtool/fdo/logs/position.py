"""How far a scan has come through its logs, for the progress bar."""

from collections.abc import Sequence

from embtool.containers.detect import Container, open_container
from embtool.containers.kinds import JSON_TEXT, PLAIN_TEXT, Kind
from embtool.containers.options import RecordOptions
from embtool.storage.location import Location

_READ_FRONT_TO_BACK = PLAIN_TEXT | JSON_TEXT | {Kind.TFRECORD, Kind.ARROW_STREAM}


class Position:
    """Counts bytes as they are stored, since the length of a gzipped log's text is unknown."""

    def __init__(self) -> None:
        self.total = 0
        self._earlier = 0
        self._current: Container | None = None

    @property
    def done(self) -> int:
        return self._earlier + (self._current.bytes_read if self._current else 0)

    def measure(self, paths: Sequence[Location], options: RecordOptions) -> None:
        """Set `total`. It stays 0 if a log is a pipe, or is not read front to back."""
        total = 0
        for path in paths:
            if path.is_stream():
                return
            with open_container(path, options) as container:
                if container.content not in _READ_FRONT_TO_BACK:
                    return
                total += sum(info.size for file in container.inputs if (info := file.stat()))
        self.total = total

    def move_to(self, container: Container) -> None:
        self._earlier, self._current = self.done, container
