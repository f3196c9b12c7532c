"""Bringing a model's config up to date, so that Keras builds layers that fit the new arrays."""

from collections.abc import Mapping
from typing import Any

from embtool.formats.checkpoints.keras.origin import Place
from embtool.formats.checkpoints.tables_file import objects_in, without_tuple
from embtool.layout.layout import Layout
from embtool.tables.table import Table

# What an `Embedding` calls its rows and its width, and what a table of keras-rs does.
_SIZES = (("input_dim", "output_dim"), ("vocabulary_size", "embedding_dim"))


def places_named(config: object, name: str) -> list[Place]:
    """The size of each layer or table of this name."""
    named = (item for item in objects_in(config) if item.get("name") == name)
    sizes = ((item.get(rows), item.get(dim)) for item in named for rows, dim in _SIZES)
    return [Place(rows, dim) for rows, dim in sizes if type(rows) is int and type(dim) is int]


def resize(config: object, name: str | None, old: Place, new: Table) -> bool:
    """Give the layer or table of this name its new shape. False if the config lacks it."""
    is_found = False
    for item in objects_in(config):
        for rows, dim in _SIZES:
            if (item.get("name"), item.get(rows), item.get(dim)) == (name, old.rows, old.dim):
                item[rows], item[dim], is_found = new.rows, new.dim, True
    return is_found


def rescale(layer: Mapping[str, Any], old: int | None, new: int | None) -> None:
    """Change the global batch size in the features of a keras-rs layer."""
    if not old or not new:
        return
    for feature in objects_in(layer.get("feature_configs")):
        if isinstance(feature.get("name"), str):
            for shape in (feature["input_shape"], feature["output_shape"]):
                if (sizes := without_tuple(shape)) and sizes[0]:
                    sizes[0] = max(1, sizes[0] * new // old)


def restack(layer: dict[str, Any], mode: str | None, layout: Layout) -> None:
    """Set the `table_stacking` of a keras-rs layer to what `--stack` asks for."""
    names = {table["name"] for table in layer["tables"]}
    stacks = [list(stack.tables) for stack in layout.stacks if stack.tables[1:]]
    if mode == "auto":
        layer["table_stacking"] = "auto"
    elif mode is not None:
        layer["table_stacking"] = [stack for stack in stacks if stack[0] in names] or None
