"""The demo's input files, and the commands that take them through the whole job."""

import io

import numpy as np

from embtool.errors import BadInput
from embtool.storage.inputs import PathLike, locate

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
    if folder.names() or (folder.exists() and not folder.is_folder()):
        raise BadInput(f"{folder} is not an empty directory. Name a new one for the demo.")
    random = np.random.default_rng(0)
    weights, gradients = io.BytesIO(), io.BytesIO()
    np.save(weights, random.standard_normal((_ROWS, _DIM), np.float32))
    np.savez(
        gradients,
        ids=random.zipf(1.2, (_STEPS, _BATCH)) % _ROWS,
        grads=random.standard_normal((_STEPS, _BATCH, _DIM), np.float32),
    )
    (folder / "weights.npy").write(weights.getvalue())
    (folder / "grads.npz").write(gradients.getvalue())
    return [line.split() for line in _COMMANDS.strip().splitlines()]
