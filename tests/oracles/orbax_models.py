"""Descriptions of SparseCore models and their values, shared by the tests and the library's side.

A slice is `[devices, SparseCores per device, global batch size]`. A table's features are
`[name, samples per example]`. `stacks` is "auto", or those made by hand.
"""

import numpy as np

SLOTS = {
    "sgd": {},
    "adagrad": {"accumulator": "accumulators"},
    "adagrad_momentum": {"accumulator": "accumulators", "momentum": "momenta"},
    "adam": {"momentum": "momenta", "velocity": "velocities"},
    "ftrl": {"accumulator": "accumulators", "linear": "linears"},
    "f2a": {"accumulator": "accumulators", "local_step": "local_step"},
    "laprop": {"mu": "mu", "nu": "nu"},
    "custom": {"0": "0", "1": "1"},
}
STEP = 70


def table(name, rows, dim, optimizer, features=None):
    return {
        "name": name,
        "rows": rows,
        "dim": dim,
        "optimizer": optimizer,
        "features": features or [[f"{name}_ids", 1]],
    }


def values(model, name, part):
    """Every number is different, and exact in float32. Part 0 is the table, 1 its first slot."""
    number, spec = next(item for item in enumerate(model["tables"]) if item[1]["name"] == name)
    first = (3 * number + part) << 16
    return (first + 64 * np.arange(spec["rows"])[:, None] + np.arange(spec["dim"])).astype("f4")


def expected_arrays(model, spec):
    names = ["parameters", *SLOTS[spec["optimizer"]].values()]
    return {array: values(model, spec["name"], part) for part, array in enumerate(names)}


# The checkpoints in fixtures/orbax/, which `orbax_library.py fixtures DIR` writes.
FIXTURE_MODELS = {
    "mixed": {
        "tables": [
            table("a_sgd", 40, 8, "sgd"),
            table("user", 300, 12, "adagrad", [["viewer", 1], ["friends", 2]]),
            table("item", 131, 5, "adagrad"),
            table("word", 77, 8, "adam"),
            table("geo", 9, 3, "laprop"),
            table("tag", 20, 4, "custom"),
        ],
        "stacks": [{"name": "my.stack/0", "tables": ["item", "user"], "rotation": 3}],
        "source": [4, 4, 64],
        "tree": "nnx",
        "ocdbt": True,
    },
    "auto": {
        "tables": [table(name, 90, 8, "adagrad") for name in "abc"],
        "features": "dict",
        "stacks": "auto",
        "source": [4, 2, 262144],
        "tree": "linen",
        "ocdbt": True,
        "zarr3": True,
        "chunk_bytes": 256,
    },
}

# The models of orbax_trainers.py. A dict visits RecML's numbered tables as 0, 10, 2.
DLRM = {
    "tables": [
        table("0", 900, 16, "adagrad"),
        table("2", 390, 16, "adagrad"),
        table("10", 700, 16, "adagrad"),
        table("11", 50, 5, "adagrad"),
    ]
}
KERAS_RS = {
    "tables": [
        table("user", 300, 8, "adagrad", [["a", 1]]),
        table("item", 131, 5, "adagrad", [["b", 1]]),
        table("word", 77, 12, "adam"),
        table("geo", 9, 3, "sgd"),
    ]
}
OPTAX = {"tables": [table("small", 6, 4, "adagrad")], "resized": 9}
