"""The manifest: everything about one version of a set, as checksummed JSON."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import xxhash

from embtool.engine.source import LeftBehind
from embtool.errors import BadInput, Damaged, EmbtoolError, damaged
from embtool.layout.layout import Layout, layout_from_json, layout_to_json
from embtool.tables.table import Table, table_from_json, table_to_json

FORMAT = 2  # The newest. A set stays in format 1 until it needs more.
DEFAULT_KEEP = 10
LARGEST_NUMBER = (1 << 62) - 1
DATA, DELTAS, FDO, EXTRAS = FOLDERS = ("data", "deltas", "fdo", "extras")
STEM = re.compile(rf"(?:{'|'.join(FOLDERS)})/([0-9]{{8,}})-[0-9a-f]{{16}}")
_EXTRAS_KEYS = ("stem", "format", "about", "blobs")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class FileRecord:
    """A file's size, the hash of all of it but its rows, and the offset of its `index`."""

    size: int
    hash: str
    index: int


@dataclass(frozen=True)
class Batch:
    """Files written together, with the same datasets in each: one for each host, or just one.

    `seed` starts their checksums. `datasets` is how many each file's `index` lists.
    """

    seed: str
    datasets: int
    files: tuple[FileRecord, ...]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Delta:
    stem: str
    rows: int


@dataclass(frozen=True)
class KeyFile:
    stem: str
    text_bytes: int
    rows: int


@dataclass(frozen=True)
class StoredTable:
    """A table in a set. Its arrays are in the batch `base`, from `first_dataset` on.

    `block_rows` is how many rows one checksum covers. Later deltas override earlier ones.
    The table's last `added_rows` rows came after the base was written, and are only in deltas.
    """

    id: str
    spec: Table
    base: str
    first_dataset: int
    block_rows: int
    deltas: tuple[Delta, ...] = ()
    keys: tuple[KeyFile, ...] = ()
    added_rows: int = 0

    @property
    def base_spec(self) -> Table:
        """The table as far as its base holds it."""
        if not self.added_rows:
            return self.spec
        return replace(self.spec, rows=self.spec.rows - self.added_rows)

    @property
    def stems(self) -> list[str]:
        return [self.base, *(item.stem for item in self.deltas), *(item.stem for item in self.keys)]


@dataclass(frozen=True)
class StoredSheet:
    stem: str
    kind: str
    about: Mapping[str, Any]


@dataclass(frozen=True)
class StoredExtras:
    stem: str
    format: str
    about: Mapping[str, Any]
    blobs: Mapping[str, int]  # Their sizes, in the order of the file's datasets.
    left_behind: Mapping[str, LeftBehind] | None = None


@dataclass(frozen=True)
class History:
    """Which versions are kept, and which files only they still need.

    keep: how many versions that changed rows to keep.
    row_versions: the kept versions that changed rows.
    oldest: every version from this one on is kept.
    retired: for each stem that this version does not use, the last version that did.
    once: for each recent `--once` key, the version that committed it.
    once_files: hold the earlier ones.
    lost: kept versions whose manifests are known to be damaged.
    """

    keep: int = DEFAULT_KEEP
    row_versions: tuple[int, ...] = ()
    oldest: int = 1
    retired: Mapping[str, int] = field(default_factory=dict)
    once: Mapping[str, int] = field(default_factory=dict)
    lost: tuple[int, ...] = ()
    once_files: tuple[KeyFile, ...] = ()


@dataclass(frozen=True)
class Manifest:
    """One version. `batches` is keyed by stem: the start of the files' paths within the set."""

    set_id: str
    version: int = 0
    made_by: Mapping[str, Any] = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)
    tables: Mapping[str, StoredTable] = field(default_factory=dict)
    sheets: tuple[StoredSheet, ...] = ()
    extras: tuple[StoredExtras, ...] = ()
    batches: Mapping[str, Batch] = field(default_factory=dict)
    history: History = field(default_factory=History)
    format: int = 1

    @property
    def least_format(self) -> int:
        """The oldest format that can describe this version."""
        has_grown = any(table.added_rows or table.keys[1:] for table in self.tables.values())
        return 2 if has_grown or self.history.once_files else 1

    @property
    def stems(self) -> set[str]:
        """The batches that this version's contents lie in."""
        of_tables = {stem for table in self.tables.values() for stem in table.stems}
        of_keys = {file.stem for file in self.history.once_files}
        attached = {item.stem for item in self.sheets} | {item.stem for item in self.extras}
        return of_tables | of_keys | attached


def file_name(stem: str, number: int) -> str:
    return f"{stem}-{number:05d}.h5"


def encode(manifest: Manifest) -> bytes:
    assert manifest.format >= manifest.least_format
    history = dict(vars(manifest.history))
    once_files = history.pop("once_files")
    if manifest.format > 1:
        history["once_files"] = [vars(file) for file in once_files]
    body = {
        "format": manifest.format,
        "set_id": manifest.set_id,
        "version": manifest.version,
        "made_by": manifest.made_by,
        "layout": layout_to_json(manifest.layout),
        "tables": [_table_to_json(table, manifest.format) for table in manifest.tables.values()],
        "sheets": [asdict(sheet) for sheet in manifest.sheets],
        "extras": [{key: getattr(item, key) for key in _EXTRAS_KEYS} for item in manifest.extras],
        # Earlier releases pass over an unknown key here, but refuse one inside a record.
        "left_behind": {item.stem: item.left_behind for item in manifest.extras},
        "batches": {
            stem: {**vars(batch), "files": [vars(file) for file in batch.files]}
            for stem, batch in manifest.batches.items()
        },
        "history": history,
    }
    rest = json.dumps(body, allow_nan=False).encode()[1:] + b"\n"
    return _first_line(rest) + rest


def encode_checked(manifest: Manifest, root: object) -> bytes:
    """Like `encode`, but it refuses a manifest that would not read back."""
    try:
        decode(data := encode(manifest), root)
    except (ValueError, Damaged):
        raise BadInput(
            f"{root} could not be read after this change, since a number in it is out of range. "
            "Nothing was changed."
        ) from None
    return data


def _first_line(rest: bytes) -> bytes:
    return b'{"hash": "%s",\n' % xxhash.xxh3_64_hexdigest(rest).encode()


def _table_to_json(table: StoredTable, format: int) -> dict[str, Any]:
    record = {
        "id": table.id,
        **table_to_json(table.spec),
        "base": table.base,
        "first_dataset": table.first_dataset,
        "block_rows": table.block_rows,
        "deltas": [vars(delta) for delta in table.deltas],
    }
    if format > 1:
        return record | {"keys": list(map(vars, table.keys)), "added_rows": table.added_rows}
    keys = [{"stem": file.stem, "text_bytes": file.text_bytes} for file in table.keys]
    return record | {"keys": keys[0] if keys else None}


def decode(data: bytes, path: object) -> Manifest:
    first, newline, rest = data.partition(b"\n")
    intact = first + newline == _first_line(rest)
    try:
        body = json.loads(data)
        newer = body["format"] > FORMAT
        if intact and not newer:
            return _from_json(body)
    except (*_MALFORMED, EmbtoolError):
        raise damaged(path, "it is not a whole manifest.") from None
    if intact:
        raise BadInput(
            f"{path} is in format {body['format']}, but this embtool reads up to format {FORMAT}. "
            "Upgrade embtool."
        )
    raise damaged(path, "it does not match its own hash.")


def _from_json(body: Mapping[str, Any]) -> Manifest:
    history, left_behind = body["history"], body.get("left_behind", {})
    history = history | {key: tuple(history[key]) for key in ("row_versions", "lost")}
    if (format := body["format"]) > 1:
        history["once_files"] = tuple(KeyFile(**file) for file in history["once_files"])
    manifest = Manifest(
        format=format,
        set_id=body["set_id"],
        version=body["version"],
        made_by=body["made_by"],
        layout=layout_from_json(body["layout"]),
        tables={record["name"]: _table_from_json(record, format) for record in body["tables"]},
        sheets=tuple(StoredSheet(**record) for record in body["sheets"]),
        extras=tuple(
            StoredExtras(**record, left_behind=left_behind.get(record["stem"]))
            for record in body["extras"]
        ),
        batches={
            stem: Batch(**{**batch, "files": tuple(FileRecord(**file) for file in batch["files"])})
            for stem, batch in body["batches"].items()
        },
        history=History(**history),
    )
    # A stem becomes a path, so nothing else may pass for one.
    if manifest.stems != manifest.batches.keys() or not all(map(STEM.fullmatch, manifest.batches)):
        raise ValueError
    if not all(_is_consistent(manifest)):
        raise ValueError
    return manifest


def _is_consistent(manifest: Manifest) -> Iterator[bool]:
    """The hash rules out damage, but not a slip by some other program that writes manifests."""

    def counts(*numbers: object, least: int = 0) -> bool:
        return all(type(number) is int and least <= number <= LARGEST_NUMBER for number in numbers)

    history, batches, layout = manifest.history, manifest.batches, manifest.layout
    yield counts(
        manifest.version, history.keep, history.oldest, layout.shards, layout.hosts, least=1
    )
    yield counts(
        *history.row_versions, *history.lost, *history.retired.values(), *history.once.values()
    )
    yield (
        history.oldest <= manifest.version
        and {"time", "command", "details"} <= manifest.made_by.keys()
    )
    yield counts(manifest.format, least=manifest.least_format)
    yield all(counts(file.rows, file.text_bytes) for file in history.once_files)
    for stack in layout.stacks:
        yield len(stack.tables) == len(stack.rotations) and counts(*stack.rotations)
        yield all(isinstance(name, str) for name in stack.tables)
    for batch in batches.values():
        yield bool(batch.files) and counts(batch.datasets, *(file.size for file in batch.files))
        yield all(
            counts(file.index) and file.index + batch.datasets <= file.size for file in batch.files
        )
    for name, table in manifest.tables.items():
        yield name == table.spec.name and len(batches[table.base].files) == layout.hosts
        yield counts(table.block_rows, *(delta.rows for delta in table.deltas), least=1)
        yield counts(*(size for row in table.spec.arrays.values() for size in row.shape), least=1)
        yield counts(table.first_dataset, table.added_rows, table.spec.rows - table.added_rows)
        yield all(counts(file.rows, file.text_bytes) for file in table.keys)
        yield not table.keys or sum(file.rows for file in table.keys) == table.spec.rows
        yield table.first_dataset + len(table.spec.arrays) <= batches[table.base].datasets
    for sheet in manifest.sheets:
        yield isinstance(sheet.kind, str) and isinstance(sheet.about, dict)
    for extras in manifest.extras:
        yield isinstance(extras.format, str) and isinstance(extras.about, dict)
        yield counts(*extras.blobs.values())
        for array in (extras.left_behind or {}).values():
            yield isinstance(array["table"], str) and isinstance(array["same_shape"], bool)


def _table_from_json(record: Mapping[str, Any], format: int) -> StoredTable:
    keys = record["keys"]
    if format == 1:
        keys = [] if keys is None else [{**keys, "rows": record["rows"]}]
    return StoredTable(
        id=record["id"],
        spec=table_from_json(record),
        base=record["base"],
        first_dataset=record["first_dataset"],
        block_rows=record["block_rows"],
        deltas=tuple(Delta(**delta) for delta in record["deltas"]),
        keys=tuple(KeyFile(**file) for file in keys),
        added_rows=record["added_rows"] if format > 1 else 0,
    )
