"""Print the temporaries, in units of the table, that the TPU compiler needs to work on a table.

Runs in the Python that has libtpu. No TPU is needed, and nothing is executed.
"""

import json
import os
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax_tpu_embedding.sparsecore.utils import utils

from embtool.ops.compiling import child
from embtool.ops.move.mesh.device_rows import putter, rows_of, trainers_format
from embtool.tables.table import RowType

ROWS, WIDTH, DEVICES = 1 << 22, 24, 4  # Rows on each device.
SIZE = ROWS * WIDTH * 4
ROW = RowType(np.dtype(np.float32), (WIDTH,))


def step(form_of):
    """The library's lookup and update, on tables in the format that `form_of` gives a sharding."""
    table = {"rows": ROWS * DEVICES, "dim": WIDTH, "samples": [64]}
    stack = {"tables": [table], "optimizer": "sgd", "max_ids": 8, "max_uniques": 8, "buffer": 512}
    job = {"generation": "v5p", "shape": [2, 2, 1], "sparsecores_per_device": 4}
    with mock.patch.object(utils, "embedding_table_format_with_sharding", form_of):
        return child._compile({**job, "minibatching": False, "stacks": [stack]})["bytes"] - SIZE


def windows():
    device = topologies.get_topology_desc("v5p:2x2x1", "tpu").devices[0]
    plain = NamedSharding(Mesh(np.array([device]), ("x",)), PartitionSpec())
    form = trainers_format(plain, ROW)
    part = jax.ShapeDtypeStruct((ROWS, WIDTH), np.float32, sharding=form)
    window = jax.ShapeDtypeStruct((4, 1001, WIDTH), np.float32, sharding=plain)
    first = jax.ShapeDtypeStruct((), np.int32, sharding=plain)
    lowered = {
        "put": putter(form).lower(part, window, first),
        "fetch": rows_of.lower(part, first, 1024),
    }
    return {name: it.compile().memory_analysis().temp_size_in_bytes for name, it in lowered.items()}


assert os.environ["TPU_SKIP_MDS_QUERY"] == "1", "libtpu would ask a cloud metadata server"
found = {
    "step in the default layout": step(lambda sharding: sharding),
    "step": step(lambda sharding: trainers_format(sharding, ROW)),
    **windows(),
}
print(json.dumps({name: size / SIZE for name, size in found.items()}))
