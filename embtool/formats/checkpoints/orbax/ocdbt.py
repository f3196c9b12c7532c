"""An OCDBT database as the plain files that it stands for.

tensorstore decodes the index. Values are read where they lie, as it would load each one whole.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from embtool.errors import BrokenSource
from embtool.formats.checkpoints.orbax.steps import Files
from embtool.formats.metadata import check_path, parsing
from embtool.storage.blobs import Blob, MemoryBlob

MANIFEST = "manifest.ocdbt"


def flattened(files: Files, where: object) -> dict[str, Blob]:
    """An item's files, with the database's own replaced by its keys and values."""
    if MANIFEST not in files:
        raise BrokenSource(f"{where} lacks {MANIFEST}. Was it copied or saved completely?")
    plain = {path: item for path, item in files.items() if not _belongs_to_database(path)}
    with parsing(f"{where}/{MANIFEST}"):
        root = _decode(MANIFEST, files[MANIFEST].whole())["versions"][-1]["root"]
        values = dict(_values(files, root["location"], b"", where)) if "location" in root else {}
    for key in values:
        check_path(key, where)
    return plain | values


def _belongs_to_database(path: str) -> bool:
    return path == MANIFEST or path.startswith(("d/", "ocdbt.process_"))


def _values(files: Files, node: str, prefix: bytes, where: object) -> Iterator[tuple[str, Blob]]:
    path, extent = _locate(files, node, where)
    alone = f"{node.rsplit(':', 2)[0]}:0:{extent.size}"
    for entry in _decode(path, extent.whole(), alone)["entries"]:
        key = (prefix + entry["key"]).decode(errors="surrogateescape")
        if "location" in entry:
            deeper = prefix + entry["subtree_common_prefix"]
            yield from _values(files, entry["location"], deeper, where)
        elif "inline_value" in entry:
            yield key, MemoryBlob(entry["inline_value"], f"{where}/{key}")
        else:
            yield key, _locate(files, entry["indirect_value"], where)[1]


def _locate(files: Files, location: str, where: object) -> tuple[str, Blob]:
    _, base, relative, offset, size = location.split(":")
    path = unquote(base + relative)
    if path not in files or int(offset) + int(size) > files[path].size:
        fault = "cut short" if path in files else "missing"
        raise BrokenSource(f"{where}/{path} is {fault}. Was it copied or saved completely?")
    return path, files[path].part(int(offset), int(size))


def _decode(path: str, data: bytes, node: str | None = None) -> Any:
    import tensorstore

    store = tensorstore.KvStore.open("memory://").result()
    store[path] = data
    return tensorstore.ocdbt.dump(store, node).result()
