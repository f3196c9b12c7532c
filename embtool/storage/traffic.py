"""How many bytes this process has read from and written to its stores, scratch files aside."""

import threading


class Traffic:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals = {"bytes_read": 0, "bytes_written": 0}

    def count(self, read: int = 0, written: int = 0) -> None:
        with self._lock:
            self._totals["bytes_read"] += read
            self._totals["bytes_written"] += written

    def totals(self) -> dict[str, int]:
        return dict(self._totals)


TRAFFIC = Traffic()
