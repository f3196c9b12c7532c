"""Real Keras and keras-rs save models, and load what embtool made of them.

It runs one function for each line that it reads, and then prints a line: importing Keras is slow.
"""

import json
import os
import sys
import warnings

import numpy as np
from keras_rs_layers import (
    DistributedEmbedding,
    Model,
    feature,
    fill,
    keras,
    mixed_model,
    sparsecores,
    tables_in,
)

OPTIMIZERS = {
    "adam": lambda: keras.optimizers.Adam(0.5),
    "rmsprop": lambda: keras.optimizers.RMSprop(0.5, momentum=0.5, centered=True),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adagrad(use_ema=True)),
}
SLOTS = {
    "adam": {"momenta": "_momentums", "velocities": "_velocities"},
    "rmsprop": {"ms": "_velocities", "mom": "_momentums", "mg": "_average_gradients"},
    "scaled": {"accumulators": "_accumulators", "average": "_model_variables_moving_average"},
}


def crowded_model():
    """Its activations fit into one stack on 16 SparseCores, but not on 8."""
    features = {name: feature(name, 50, 8, "adagrad", batch=1 << 19) for name in "ab"}
    return Model(DistributedEmbedding(features, name="tables"))


def scheduled_model():
    """Only `a` and `c` have the very same schedule, so only they share a stack."""
    shared, equal, other = (keras.optimizers.schedules.CosineDecay(0.1, n) for n in (9, 9, 7))
    first = keras.optimizers.Adagrad(shared)
    optimizers = [first, keras.optimizers.Adagrad(equal), first, keras.optimizers.Adagrad(other)]
    features = {
        name: feature(name, 50, 8, own) for name, own in zip("abcd", optimizers, strict=True)
    }
    return Model(DistributedEmbedding(features, name="tables"))


STACKED = {
    "mixed": lambda: mixed_model("auto"),
    "crowded": crowded_model,
    "scheduled": scheduled_model,
}


def plain_model(optimizer, rows=13, dtype="float32"):
    """Two tables have one shape, and the optimizer gets them against the order of their names."""
    ids = keras.Input((1,), dtype="int32")
    user = keras.layers.Embedding(rows, 4, name="user", dtype=dtype)(ids)
    item = keras.layers.Embedding(13, 4, name="item", dtype=dtype)(ids)
    model = keras.Model(ids, keras.layers.Dense(2, name="head")(user * item))
    model.compile(OPTIMIZERS[optimizer](), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def inner(model):
    return getattr(model.optimizer, "inner_optimizer", model.optimizer)


def plain_state(model, optimizer):
    own = inner(model)
    found = {"kernel": model.get_layer("head").kernel, "step": own.iterations}
    for name in ("user", "item"):
        table = found[f"{name}/parameters"] = model.get_layer(name).embeddings
        index = own._get_variable_index(table)
        found |= {f"{name}/{k}": getattr(own, v)[index] for k, v in SLOTS[optimizer].items()}
    return {key: np.asarray(variable.numpy(), np.float32) for key, variable in found.items()}


def save(model, names, shard_bytes):
    for name in names:
        if name.endswith(".json"):
            model.save_weights(name, max_shard_size=shard_bytes / 2**30)
        elif name.endswith(".h5"):
            model.save_weights(name)
        else:
            model.save(name, zipped=name.endswith(".keras"))


def load(name, build):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Skipping")  # As Keras does with state that does not fit.
        if not name.endswith((".json", ".h5")):
            return keras.saving.load_model(name, custom_objects={"Model": Model})
        model = build()
        model.load_weights(name)
        return model


def save_plain(names, optimizer, seed, **options):
    model, random = plain_model(optimizer, **options), np.random.default_rng(seed)
    for variable in (*model.weights, *inner(model).variables[2:]):
        variable.assign(random.integers(1, 99, variable.shape))
    inner(model).iterations.assign(seed)
    save(model, names, 500)
    return plain_state(model, optimizer)


def load_plain(name, optimizer, **options):
    return plain_state(load(name, lambda: plain_model(optimizer, **options)), optimizer)


def stacked_state(model):
    return {**tables_in(model), "step": model.embedding._iterations.numpy()}


def save_stacked(names, kind, per_device):
    with sparsecores(per_device):
        model = fill(STACKED[kind]())
        save(model, names, 20_000)
        with open(f"{kind}.json", "w") as file:
            json.dump(keras.saving.serialize_keras_object(model.embedding), file)
        return stacked_state(model)


def load_stacked(name, kind, per_device):
    with sparsecores(per_device):
        return stacked_state(load(name, STACKED[kind]))


for line in sys.stdin:
    folder, function, arguments, options = json.loads(line)
    os.chdir(folder)
    np.savez("state.npz", **globals()[function](*arguments, **options))
    print("done", flush=True)
