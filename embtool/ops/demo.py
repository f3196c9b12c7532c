"""The demo: a small recommender's files, and the commands that take it through the whole job."""

import numpy as np

from embtool.engine.run import DEFAULT_RUN
from embtool.errors import BadInput
from embtool.formats.arrays.npy import npy_sink
from embtool.formats.arrays.npz import NpzSink
from embtool.ops.outputs import write_output
from embtool.rows.readers import MemoryRows
from embtool.storage.inputs import PathLike, locate
from embtool.storage.publishing import Output, new_token

_TABLES = {"ads": 100_000, "user": 30_000}
_DIM, _STEPS, _BATCH = 16, 3, 2048
# What each part of the story is for, and its commands.
STORY = {
    "A recommender has two tables, ads and user. Lay them out for the v5p-16 that trains it.": [
        "load model.emb ads.npy user.npy --optimizer adagrad --topology v5p-16 --stack auto "
        f"--batch-size {_BATCH}",
        "inspect model.emb",
    ],
    "Apply the gradients of a day's clicks, then see where two ads lie.": [
        "update model.emb grads.npz --lr 0.01",
        "lookup model.emb 1 99999 --table ads --where",
    ],
    "Training moves to a v6e-8. Move the rows, and find the limits that the clicks need there.": [
        "reshard model.emb --topology v6e-8",
        "fdo scan model.emb clicks.npz --save",
    ],
    "Write the new trainer's checkpoint, and check that every row arrived.": [
        "store model.emb ckpt --format orbax",
        "diff model.emb ckpt",
    ],
    "Export the ads for serving, and check the set's own files.": [
        "store model.emb ads.h5 --table ads --no-slots",
        "verify model.emb",
    ],
}


def prepare_demo(directory: PathLike) -> list[list[str]]:
    """Write a recommender's seeded weights, clicks and gradients into a new or empty directory.

    Returns the arguments of the commands to run there.
    """
    folder = locate(directory)
    if folder.store.is_remote:
        raise BadInput(f"the demo runs inside its directory, so {folder} must be a local one.")
    if folder.names() or (folder.exists() and not folder.is_folder()):
        raise BadInput(f"{folder} is not an empty directory. Name a new one for the demo.")
    random = np.random.default_rng(0)
    clicks: dict[str, MemoryRows] = {}
    gradients: dict[str, MemoryRows] = {}
    for name, rows in _TABLES.items():
        weights = MemoryRows(random.standard_normal((rows, _DIM), np.float32))
        output = Output(folder / f"{name}.npy", new_token())
        write_output(npy_sink(output, name, weights), [], DEFAULT_RUN)
        ids = random.zipf(1.2, (_STEPS, _BATCH)) % rows
        grads = random.standard_normal((*ids.shape, _DIM), np.float32)
        clicks[name] = MemoryRows(ids.reshape(-1))
        gradients |= {f"{name}/ids": MemoryRows(ids), f"{name}/grads": MemoryRows(grads)}
    for name, arrays in {"clicks.npz": clicks, "grads.npz": gradients}.items():
        write_output(NpzSink(Output(folder / name, new_token()), arrays), [], DEFAULT_RUN)
    return [command.split() for commands in STORY.values() for command in commands]
