"""Trainers that save through Orbax without a spec, each saving and restoring as its docs do.

save DIR: on 8 devices, save each trainer's state to the directory of its name.
restore DIR: on 4 devices, restore each `<name>.out`, and put what it holds into `<name>.npz`.
restore-dlrm DIR PORT RANK: the same for the DLRM, as one of two processes of 8 devices each.
"""

import os
import sys
from pathlib import Path
from unittest import mock

os.environ |= {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
os.environ["JAX_NUM_CPU_DEVICES"] = "4" if sys.argv[1] == "restore" else "8"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState
from jax.experimental.multihost_utils import process_allgather
from jax_tpu_embedding.sparsecore.lib.flax.linen import embed, embed_optimizer
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec, table_stacking
from orbax_models import DLRM, KERAS_RS, OPTAX, STEP, values

MODE, FOLDER, *CLUSTER = sys.argv[1:]
ROOT = Path(FOLDER).resolve()
CORES = 4 if MODE == "save" else 2  # A device's SparseCores: v5p before, and v6e after.


def placed(array, sharding):
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def stacked(model, tables, shards, part):
    """Each stack's array: with the model's values to be saved, or zeros to be restored into."""
    rows = {name: values(model, name, part) * (MODE == "save") for name in tables}
    stacks = table_stacking.stack_and_shard_tables(dict(tables), rows, shards, pad_value=0.0)
    return {name: np.asarray(item).reshape(-1, item.shape[-1]) for name, item in stacks.items()}


def unstacked(tables, stacks, shards):
    """The row that the library finds for each id, by `<table>/<part>`."""
    found = {}
    for part in range(3):
        arrays = {name: jax.tree.leaves(stack)[part:][:1] for name, stack in stacks.items()}
        whole = {
            name: jax.numpy.asarray(process_allgather(some[0], tiled=True))
            for name, some in arrays.items()
            if some
        }
        own = {n: t for n, t in tables.items() if t.setting_in_stack.stack_name in whole}
        for name, rows in table_stacking.unshard_and_unstack_tables(own, whole, shards).items():
            found[f"{name}/{part}"] = np.asarray(rows)
    return found


def dlrm_state(mesh):
    """What RecML's DLRM saves. Its large tables are auto-stacked, and a small one is dense."""
    features, devices = {}, mesh.shape["x"]
    for item in DLRM["tables"]:
        name, dim = item["name"], item["dim"]
        table = embedding_spec.TableSpec(
            name=name,
            vocabulary_size=item["rows"],
            embedding_dim=dim,
            initializer=jax.nn.initializers.zeros,
            optimizer=embedding_spec.AdagradOptimizerSpec(0.1),
            combiner="sum",
        )
        features[name] = embedding_spec.FeatureSpec(
            name=name, table_spec=table, input_shape=(256, 1), output_shape=(256, dim)
        )
    embedding.auto_stack_tables(features, devices, CORES)
    embedding.prepare_feature_specs_for_training(features, devices, CORES)
    tables, by_rows = embedding.get_table_specs(features), jax.NamedSharding(mesh, jax.P("x", None))
    rows, sums = (stacked(DLRM, tables, devices * CORES, part) for part in range(2))
    stacks = {
        name: embedding.EmbeddingVariables(
            placed(rows[name], by_rows),
            embedding_spec.AdagradSlotVariables(placed(sums[name], by_rows)),
        )
        for name in rows
    }
    small = values(OPTAX, "small", 0) * (MODE == "save")
    everywhere = jax.NamedSharding(mesh, jax.P())
    boxed = embed.WithSparseCoreLayout(stacks, names=("x", None), mesh=mesh)
    params = {
        "params": {
            "Embed_0": {"embedding": placed(small, everywhere)},
            "SparseCoreEmbed_0": {embed.EMBEDDING_PARAM_NAME: boxed},
        }
    }
    optimizer = embed_optimizer.create_optimizer_for_sc_model(params, optax.adagrad(0.1))
    sums = jax.tree.map(lambda _: placed(small + 0.5, everywhere), optimizer.init(params))
    spec = embedding.create_proto_from_feature_specs(features, devices, CORES)
    return {"params": params, "opt_state": sums, "step": STEP}, tables, spec


def save_dlrm(name, mesh):
    state, _, spec = dlrm_state(mesh)
    with ocp.CheckpointManager(ROOT / name) as manager:
        manager.save(STEP, args=ocp.args.PyTreeSave(state))
    (ROOT / f"{name}.pbtxt").write_text(str(spec))


def restore_dlrm(name):
    fresh, tables, _ = dlrm_state(jax.sharding.Mesh(jax.devices(), "x"))
    # RecML names no shardings. The trainer that gives up its replicas has to.
    own = ocp.checkpoint_utils.construct_restore_args(fresh) if name == "replicated" else None
    with ocp.CheckpointManager(ROOT / f"{name}.out") as manager:
        args = ocp.args.PyTreeRestore(fresh, restore_args=own)
        state = manager.restore(manager.latest_step(), args=args)
    params = state["params"]["params"]
    stacks = params["SparseCoreEmbed_0"][embed.EMBEDDING_PARAM_NAME].value
    found = unstacked(tables, stacks, jax.device_count() * CORES)
    dense = (params["Embed_0"]["embedding"], *jax.tree.leaves(state["opt_state"]))
    for part, array in enumerate(dense):
        found[f"small/{part}"] = np.asarray(array.addressable_data(0))
    found["parts"] = [len({str(s.index) for s in a.global_shards}) for a in jax.tree.leaves(stacks)]
    if jax.process_index() == 0:
        np.savez(ROOT / f"{name}.npz", step=state["step"], **found)


OPTIMIZERS = {
    "adam": optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1)),
    "adagrad": optax.adagrad(0.1),
    "rmsprop": optax.rmsprop(0.1),
    "centered_rmsprop": optax.rmsprop(0.1, centered=True, momentum=0.5),
    "adadelta": optax.adadelta(0.1),
    "momentum": optax.MultiSteps(optax.sgd(0.1, momentum=0.5), 2),
    "factored": optax.adafactor(0.1, min_dim_size_to_factor=2),
}


def optax_state(optimizer, rows):
    """The kernel has the shape that the table was saved with, and must keep its own state."""
    shape = values(OPTAX, "small", 0).shape
    params = {
        "embed": {"embedding": jax.numpy.zeros((rows, shape[1]))},
        "head": {"kernel": jax.numpy.zeros(shape)},
    }
    return TrainState.create(apply_fn=None, params=params, tx=optimizer)


def numbered(arrays):
    """Each number of each array gets a value of its own."""
    return [
        (1000 * number + np.arange(np.size(item)).reshape(np.shape(item))).astype(
            np.asarray(item).dtype
        )
        for number, item in enumerate(arrays)
    ]


def by_path(state):
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves}


def save_optax(name, optimizer):
    leaves, form = jax.tree.flatten(optax_state(optimizer, OPTAX["tables"][0]["rows"]))
    state = form.unflatten(map(jax.numpy.asarray, numbered(leaves)))
    with ocp.CheckpointManager(ROOT / name) as manager:
        manager.save(STEP, args=ocp.args.StandardSave(state))
    np.savez(ROOT / f"{name}.saved.npz", **by_path(state))


def restore_optax(name, optimizer):
    fresh = optax_state(optimizer, OPTAX["resized"])
    with ocp.CheckpointManager(ROOT / f"{name}.out") as manager:
        state = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(fresh))
    np.savez(ROOT / f"{name}.npz", **by_path(state))


def keras_models():
    """A keras-rs model, and an ordinary one whose kernel has the shape of its table."""
    import keras
    from keras_rs.layers import DistributedEmbedding, FeatureConfig, TableConfig
    from keras_rs.src.layers.embedding.jax import distributed_embedding as backend

    # A CPU has no SparseCores, and cannot tile an array as they do, which changes no value.
    untiled = type("Format", (), {"__new__": lambda _, layout, sharding: sharding})
    mock.patch.object(DistributedEmbedding, "_has_sparsecore", return_value=True).start()
    mock.patch.object(backend.jte_utils, "num_sparsecores_per_device", return_value=CORES).start()
    mock.patch.object(backend, "jax_layout", mock.Mock(Format=untiled)).start()

    @keras.saving.register_keras_serializable()
    class Ranker(keras.Model):
        def __init__(self, tables):
            super().__init__(name="ranker")
            self.tables = tables
            tables.sparsecore_build()
            tables.built = self.built = True
            self.compile(optimizer="sgd", loss="mse")

        def get_config(self):
            return {"tables": keras.saving.serialize_keras_object(self.tables)}

        @classmethod
        def from_config(cls, config):
            return cls(keras.saving.deserialize_keras_object(config["tables"]))

    features = {}
    for item in KERAS_RS["tables"]:
        name, dim = item["name"], item["dim"]
        table = TableConfig(
            name, item["rows"], dim, optimizer=item["optimizer"], placement="sparsecore"
        )
        features[item["features"][0][0]] = FeatureConfig(name, table, (64, 1), (64, dim))
    rows, dim = values(OPTAX, "small", 0).shape
    layers = [
        keras.Input((1,), dtype="int32"),
        keras.layers.Embedding(rows if MODE == "save" else OPTAX["resized"], dim, name="embed"),
        keras.layers.Dense(rows, name="up"),
        keras.layers.Dense(dim, name="down"),
    ]
    plain = keras.Sequential(layers, name="plain")
    plain.compile(optimizer="adam", loss="mse")
    plain.optimizer.build(plain.trainable_variables)
    return keras, Ranker(DistributedEmbedding(features, name="tables")), plain


def save_keras():
    keras, ranker, plain = keras_models()
    layer = ranker.tables
    tables = embedding.get_table_specs(layer._config.feature_specs)
    for part in range(3):
        for name, array in stacked(KERAS_RS, tables, jax.device_count() * CORES, part).items():
            for variable in jax.tree.leaves(layer._table_and_slot_variables[name])[part:][:1]:
                variable.assign(jax.device_put(array, variable.value.sharding))
    layer._iterations.assign(STEP)
    with ocp.CheckpointManager(ROOT / "nameless") as manager:  # As RecML saves a Keras model.
        lists = [variable.value for variable in ranker.trainable_variables], [], []
        manager.save(STEP, args=ocp.args.PyTreeSave(lists))
    variables = [*plain.variables, *plain.optimizer.variables]
    for variable, array in zip(variables, numbered(variables), strict=True):
        variable.assign(array)
    np.savez(ROOT / "keras.saved.npz", **by_path(plain.get_state_tree()))
    for name, model in (("keras_rs", ranker), ("keras_rs_weights", ranker), ("keras", plain)):
        callback = keras.callbacks.OrbaxCheckpoint(
            ROOT / name, save_weights_only=name.endswith("weights"), save_on_background=False
        )
        callback.set_model(model)
        callback.on_epoch_end(0, {})
        callback.on_train_end()


def restore_keras():
    keras, ranker, plain = keras_models()
    ranker.load_weights(str(ROOT / "keras_rs_weights.out"))
    whole = keras.saving.load_model(str(ROOT / "keras_rs.out"))
    for name, layer in (("keras_rs_weights", ranker.tables), ("keras_rs", whole.tables)):
        tables = embedding.get_table_specs(layer._config.feature_specs)
        stacks = jax.tree.map(lambda item: item.value, dict(layer._table_and_slot_variables))
        found = unstacked(tables, stacks, jax.device_count() * CORES)
        np.savez(ROOT / f"{name}.npz", step=layer._iterations.value, **found)
    plain.load_weights(str(ROOT / "keras.out"))
    rebuilt = keras.saving.load_model(str(ROOT / "keras.out"))
    for built, loaded in zip(plain.weights, rebuilt.weights, strict=True):
        np.testing.assert_array_equal(loaded, built)
    np.savez(ROOT / "keras.npz", **by_path(plain.get_state_tree()))


if MODE == "save":
    save_dlrm("dlrm", jax.sharding.Mesh(jax.devices(), "x"))
    save_dlrm("replicated", jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("copy", "x")))
    for entry in OPTIMIZERS.items():
        save_optax(*entry)
    save_keras()
elif MODE == "restore":
    restore_dlrm("replicated")
    for entry in OPTIMIZERS.items():
        restore_optax(*entry)
    restore_keras()
else:
    jax.distributed.initialize(
        f"127.0.0.1:{CLUSTER[0]}",
        2,
        int(CLUSTER[1]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{CLUSTER[0]}",
    )
    restore_dlrm("dlrm")
