"""The object graph, through which `tf.train.Checkpoint` finds each variable's key."""

from collections.abc import Collection

from embtool.formats.checkpoints.tensorflow import protos
from embtool.formats.checkpoints.tensorflow.names import OPTIMIZER_SLOT, VALUE, unescape
from embtool.formats.checkpoints.tensorflow.protos import Proto
from embtool.formats.metadata import Malformed


def _nodes(graph: Proto) -> Proto:
    for node in graph.nodes:
        if not all(0 <= child.node_id < len(graph.nodes) for child in node.children):
            raise Malformed("its object graph points to an object that it does not have")
    return graph.nodes


def read_nodes(stored: bytes) -> Proto:
    return _nodes(protos.parse("ObjectGraph", stored))


def keys_known_as(nodes: Proto, names: Collection[str]) -> set[str]:
    """The keys of the variables that some object holds under one of these names."""
    held = {child.node_id for node in nodes for child in node.children if child.local_name in names}
    return {attribute.checkpoint_key for number in held for attribute in nodes[number].attributes}


def graph_for(stored: bytes, keys: Collection[str]) -> bytes:
    """The graph with a variable for each of `keys`, and for no other key."""
    graph = protos.parse("ObjectGraph", stored)
    nodes = _nodes(graph)
    known = {attribute.checkpoint_key for node in nodes for attribute in node.attributes}
    gone = {key for key in known if key.endswith(VALUE) and key not in keys}
    new = [key for key in keys if key.endswith(VALUE) and key not in known]
    if not gone and not new:
        return stored
    _remove(nodes, gone)
    for key in new:
        if OPTIMIZER_SLOT not in key:
            _add(nodes, key)
    return graph.SerializeToString()


def _remove(nodes: Proto, keys: Collection[str]) -> None:
    """Nodes are known by position, so a removed variable leaves an empty one."""
    emptied = set()
    for number, node in enumerate(nodes):
        if any(attribute.checkpoint_key in keys for attribute in node.attributes):
            node.ClearField("attributes")
            emptied.add(number)
    for node in nodes:
        for position in reversed(range(len(node.children))):
            if node.children[position].node_id in emptied:
                del node.children[position]
        for position in reversed(range(len(node.slot_variables))):
            slot = node.slot_variables[position]
            if {slot.original_variable_node_id, slot.slot_variable_node_id} & emptied:
                del node.slot_variables[position]


def _add(nodes: Proto, key: str) -> None:
    node = nodes[0] if nodes else nodes.add()
    for name in map(unescape, key.removesuffix(VALUE).split("/")):
        node.has_checkpoint_values.value = True
        child = next((child for child in node.children if child.local_name == name), None)
        if child is None:
            child = node.children.add(node_id=len(nodes), local_name=name)
            nodes.add()
        node = nodes[child.node_id]
    node.has_checkpoint_values.value = True
    node.attributes.add(name=VALUE.rpartition("/")[2], checkpoint_key=key)
