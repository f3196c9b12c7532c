"""The demo's input files, and the commands that take them through the whole job."""

import numpy as np

from embtool.engine.run import DEFAULT_RUN
from embtool.errors import BadInput
from embtool.formats.arrays.npy import npy_sink
from embtool.formats.arrays.npz import NpzSink
from embtool.ops.outputs import write_output
from embtool.rows.readers import MemoryRows
from embtool.storage.inputs import PathLike, locate
from embtool.storage.publishing import Output, new_token

_ROWS, _DIM, _STEPS, _BATCH = 100_000, 16, 3, 2048
_COMMANDS = """
load ads.emb weights.npy --table ads --optimizer rmsprop --topology v5p-16
inspect ads.emb
update ads.emb grads.npz --lr 0.01
lookup ads.emb 1 99999 --where
fdo record ads.emb --program-key demo --table ads --max-ids 96 --max-uniques 64 \
    --sample-count 256 --num-replica 8 --feature-width 16 --num-sc-per-chip 4
reshard ads.emb --topology v6e-8
fdo show ads.emb
shard ads.emb shards --shards 5 --strategy div
store ads.emb ads.h5
diff shards ads.h5
verify ads.emb
"""


def prepare_demo(directory: PathLike) -> list[list[str]]:
    """Write seeded weights and gradients into a new or empty directory.

    Returns the arguments of the commands to run there.
    """
    folder = locate(directory)
    if folder.store.is_remote:
        raise BadInput(f"the demo runs inside its directory, so {folder} must be a local one.")
    if folder.names() or (folder.exists() and not folder.is_folder()):
        raise BadInput(f"{folder} is not an empty directory. Name a new one for the demo.")
    random = np.random.default_rng(0)
    weights = MemoryRows(random.standard_normal((_ROWS, _DIM), np.float32))
    gradients = {
        "ids": MemoryRows(random.zipf(1.2, (_STEPS, _BATCH)) % _ROWS),
        "grads": MemoryRows(random.standard_normal((_STEPS, _BATCH, _DIM), np.float32)),
    }
    npy, npz = (Output(folder / name, new_token()) for name in ("weights.npy", "grads.npz"))
    write_output(npy_sink(npy, "weights", weights), [], DEFAULT_RUN)
    write_output(NpzSink(npz, gradients), [], DEFAULT_RUN)
    return [line.split() for line in _COMMANDS.strip().splitlines()]
