"""How tables are saved that came with no PyTorch checkpoint around them."""

import json

from embtool.containers.pickles import Value
from embtool.engine.source import Source, SourceTable
from embtool.formats.arrays.details import details_text, parse_details, with_details
from embtool.formats.checkpoints.torch.tensors import Tensor
from embtool.formats.checkpoints.torch.trees import Checkpoint, nodes_of, tensors_of
from embtool.tables.table import PARAMETERS

_NOTE = "embtool"


def checkpoint_of(source: Source) -> Checkpoint:
    """`model` is the `state_dict` of a `ModuleDict` of embeddings."""
    model: dict[str, Value] = {}
    state = {}
    for name, table in source.tables.items():
        tensors = {array: Tensor.of(reader) for array, reader in table.readers.items()}
        model[f"{name}.weight"] = tensors.pop(PARAMETERS)
        if tensors:
            state[f"{name}.weight"] = tensors
    note = json.dumps({name: details_text(spec) for name, spec in source.specs.items()})
    optimizer = {"optimizer": {"state": state}} if state else {}
    return Checkpoint("file", {"model": model, **optimizer, _NOTE: note})


def tables_in(checkpoint: Checkpoint, where: str) -> list[SourceTable]:
    """The tables that embtool's note lists, if the checkpoint has just their tensors."""
    nodes = nodes_of(checkpoint.tree)
    if _NOTE not in nodes or not isinstance(nodes[_NOTE].value, str):
        return []
    notes, tensors = json.loads(nodes[_NOTE].value), tensors_of(nodes)
    keys = {
        name: {array: _key(name, array) for array in parse_details(text, name, where).arrays}
        for name, text in notes.items()
    }
    if tensors.keys() != {key for own in keys.values() for key in own.values()}:
        return []
    tables = []
    for name, own in keys.items():
        if len({tensors[key].shape[:1] for key in own.values()}) > 1:
            return []
        table = SourceTable.of(name, {array: tensors[key].rows() for array, key in own.items()})
        tables.append(with_details(table, notes[name], where))
    return tables


def _key(name: str, array: str) -> str:
    if array == PARAMETERS:
        return f"model.{name}.weight"
    return f"optimizer.state.{name}.weight.{array}"
