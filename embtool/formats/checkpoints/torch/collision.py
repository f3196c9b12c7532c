"""TorchRec's managed collision, which hands out a table's rows to raw ids."""

import re
from collections.abc import Mapping, Sequence

from embtool.engine.source import Keys
from embtool.formats.checkpoints.hashed.join import row_keys
from embtool.formats.checkpoints.torch.origin import keys_of
from embtool.formats.checkpoints.torch.tensors import Tensor
from embtool.formats.metadata import Malformed
from embtool.tables.bounds import INT64_MAX
from embtool.tables.table import Table

_TABLE = re.compile(r"((?:.*\.)?)_embedding_module\.(?:embeddings|embedding_bags)\.([^.]+)\.weight")
_MODULES = "_managed_collision_collection._managed_collision_modules"
_MAPS = ("_mch_sorted_raw_ids", "_mch_remapped_ids_mapping")


def maps_of(table: str, tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
    """The keys of the raw ids and of the rows that they own, if the table at this key has them."""
    match = _TABLE.fullmatch(table)
    keys = tuple(f"{match[1]}{_MODULES}.{match[2]}.{name}" for name in _MAPS) if match else ()
    return keys if all(key in tensors for key in keys) else ()


def carries_keys(table: Table) -> bool:
    return any(map(_TABLE.fullmatch, keys_of(table)))


def keys_from(maps: Sequence[str], tensors: Mapping[str, Tensor], rows: int) -> Keys:
    ids, owned = (tensors[key] for key in maps)
    if len(ids.shape) != 1 or ids.shape != owned.shape or {ids.dtype, owned.dtype} != {"int64"}:
        raise Malformed(f"{maps[0]} is {ids}, and {maps[1]} is {owned}")
    return row_keys(ids.rows(), owned.rows(), rows, unused=INT64_MAX, what=maps[1])
