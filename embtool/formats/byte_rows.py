"""Plain bytes as readers of uint8 rows, the form in which they are carried and written."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from embtool.rows.readers import FileRows, MemoryRows, RowReader
from embtool.storage.blobs import Blob
from embtool.tables.table import BYTE


def bytes_reader(data: bytes) -> RowReader:
    return MemoryRows(np.frombuffer(data, np.uint8))


def json_reader(value: object) -> RowReader:
    return bytes_reader(json.dumps(value).encode())


def file_reader(file: Blob) -> RowReader:
    return FileRows(file, 0, file.size, BYTE)


def bytes_of(reader: RowReader) -> bytes:
    """Read it all into memory, so it must be small."""
    return reader.slice(0, reader.rows).tobytes()


def json_of(reader: RowReader) -> Any:
    return json.loads(bytes_of(reader))


def under_prefix(readers: Mapping[str, RowReader], prefix: str) -> dict[str, RowReader]:
    """Those whose names start with `prefix`, by the rest of their names."""
    return {
        name.removeprefix(prefix): reader
        for name, reader in readers.items()
        if name.startswith(prefix)
    }
