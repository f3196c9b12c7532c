"""Makes fixtures/keras_rs. Usage: SCRIPT FOLDER, with keras, keras-rs and jax-tpu-embedding.

keras-rs is told that its four CPU devices have two SparseCores each, as a v6e-4 does.
"""

import os
import sys
from unittest import mock

os.environ |= {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}

import jax
import keras
import numpy as np
from keras_rs.layers import DistributedEmbedding, FeatureConfig, TableConfig
from keras_rs.src.layers.embedding.jax import distributed_embedding as backend

SLOTS = {
    "accumulator": "accumulators",
    "linear": "linears",
    "momentum": "momenta",
    "velocity": "velocities",
}
STEP = 12


class Untiled:
    """A CPU cannot tile an array as a SparseCore does, which changes no value."""

    def __new__(cls, layout, sharding):
        return sharding


class Model(keras.Model):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding
        self.built = True

    def get_config(self):
        return {"embedding": keras.saving.serialize_keras_object(self.embedding)}


def build(stacking):
    adagrad, adam = keras.optimizers.Adagrad(0.25), keras.optimizers.Adam(0.5, beta_1=0.75)

    def feature(name, rows, dim, optimizer, placement="sparsecore"):
        table = TableConfig(name, rows, dim, optimizer=optimizer, placement=placement)
        return FeatureConfig(f"{name}_id", table, (16, 1), (16, dim))

    # The features' order is neither that of their paths nor that of the tables' names.
    features = {
        "c": feature("geo", 70, 5, adagrad),
        "a": feature("user", 13, 8, adagrad),
        "b": [feature("item", 20, 6, adagrad), feature("brand", 9, 12, adam)],
        "d": feature("day", 7, 3, "sgd", "default_device"),
        "e": feature("zone", 11, 2, keras.optimizers.Ftrl(0.125)),
    }
    layer = DistributedEmbedding(features, table_stacking=stacking, name="tables")
    layer.sparsecore_build()
    layer._default_device_embedding_layers["d"].build((16, 1))
    layer.built = True
    return layer


def fill(layer):
    """Random values, and each table's as the library's own unstacking finds them."""
    random = np.random.default_rng(0)
    for variable in layer.weights:
        variable.assign(random.integers(1, 999, variable.shape) if variable.shape else STEP)
    specs = backend.embedding.get_table_specs(layer._config.feature_specs)
    expected = {"day/parameters": layer._default_device_embedding_layers["d"].embeddings.numpy()}
    for stack, (table, slots) in layer._table_and_slot_variables.items():
        members = {k: v for k, v in specs.items() if v.stacked_table_spec.stack_name == stack}
        named = {SLOTS[name]: slot for name, slot in slots._asdict().items()}
        for array, variable in {"parameters": table, **named}.items():
            stacked = {stack: jax.numpy.asarray(variable.numpy())}
            tables = backend.jte_table_stacking.unshard_and_unstack_tables(members, stacked, 8)
            expected |= {f"{name}/{array}": np.asarray(rows) for name, rows in tables.items()}
    return expected


with (
    mock.patch.object(DistributedEmbedding, "_has_sparsecore", return_value=True),
    mock.patch.object(backend.jte_utils, "num_sparsecores_per_device", return_value=2),
    mock.patch.object(backend, "jax_layout", mock.Mock(Format=Untiled)),
):
    for name, stacking in {"auto": "auto", "listed": [["item", "geo"]]}.items():
        model = Model(build(stacking))
        np.savez_compressed(f"{sys.argv[1]}/{name}.npz", **fill(model.embedding))
        model.save(f"{sys.argv[1]}/{name}.keras")
