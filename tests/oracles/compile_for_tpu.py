"""Compile every kernel with the real TPU compiler, and print what each does with memory.

Runs in the Python that has libtpu. No TPU is needed, and nothing is executed. The topology
`cpu` asks the CPU's compiler, which every machine has.
"""

import json
import os
import sys

import jax
import numpy as np
from jax.experimental import topologies

from embtool.kernels.optimizers import all_rules, settings_for_step
from embtool.kernels.step import add_gradients, put_rows, step_rows
from embtool.kernels.working_set import Kernel
from embtool.tables.dtypes import dtype_named
from embtool.tables.table import Optimizer, RowType, Table

ROWS, TOUCHED, PIECE, DIM = 1 << 18, 49_152, 8192, 64
FLOAT = np.dtype(np.float32)
COMMON = {"clip_gradient_max": 1, "clip_weight_min": -1, "weight_decay": 0.1}


def kernels(device):
    """Each kernel's name, the bytes that it should work in, and its lowering."""

    def shaped(shape, dtype=FLOAT):
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=jax.sharding.SingleDeviceSharding(device)
        )

    cases = [(name, "float32", {}) for name in all_rules()]
    for name, dtype, given in [*cases, ("adam", "bfloat16", COMMON), ("sgd", "float16", {})]:
        arrays = {"parameters": RowType(dtype_named(dtype), (DIM,))}
        rule = all_rules()[name]
        arrays |= {slot: RowType(FLOAT, rule.slot_shape(slot, DIM)) for slot in rule.slots}
        table = Table("t", ROWS, arrays, Optimizer(name, {"lr": 0.1, **given}))
        kernel = Kernel(table, *settings_for_step(table, {}), FLOAT, device)
        state, sums = shaped((ROWS, kernel.state_width)), shaped((TOUCHED, kernel.sums_width))
        indices, count = shaped((TOUCHED,), np.int32), shaped((), np.int32)
        queue = indices, indices, shaped((TOUCHED,)), count
        numbers = dict.fromkeys(kernel.numbers, shaped(()))
        lowered = step_rows.lower(state, sums, *queue, numbers, kernel.program)
        yield f"{name} {dtype}", (state.size + sums.size) * 4, lowered
    piece = shaped((PIECE,), np.int32), shaped((PIECE, DIM))
    yield "add", sums.size * 4, add_gradients.lower(sums, *piece)
    yield "put", state.size * 4, put_rows.lower(state, count, shaped((PIECE, kernel.state_width)))


def main(topology):
    assert os.environ["TPU_SKIP_MDS_QUERY"] == "1", "libtpu would ask a cloud metadata server"
    if topology == "cpu":
        device = jax.devices("cpu")[0]
    else:
        device = topologies.get_topology_desc(topology, "tpu").devices[0]
    found = {}
    for name, held, lowered in kernels(device):
        memory = lowered.compile().memory_analysis()
        found[name] = {
            "held": held,
            "donated": memory.alias_size_in_bytes,
            "temporary": memory.temp_size_in_bytes,
        }
    print(json.dumps({"device": device.device_kind, "kernels": found}))


main(sys.argv[1])
