"""Orbax saves steps of several forms, and restores embtool's copies by its documented calls.

Usage: `save`, `restore`, or `hosts RANK PORT`, in the directory of the checkpoints.
The last two print what they found as JSON.
"""

import json
import os
import sys

import jax

if sys.argv[1] == "hosts":
    jax.config.update("jax_num_cpu_devices", 4)
    address = f"127.0.0.1:{sys.argv[3]}"
    jax.distributed.initialize(
        address,
        2,
        int(sys.argv[2]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
else:
    jax.config.update("jax_num_cpu_devices", 8)

import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax_tpu_embedding.sparsecore.lib.flax.linen import embed, embed_optimizer
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec, table_stacking
from orbax.checkpoint import v1

ROWS = {"0": 400, "1": 39, "10": 300, "s": 20}
NAMING = ocp.CheckpointManagerOptions(step_prefix="checkpoint", step_format_fixed_length=8)
SHARDS = 16


def linen_state(devices, batch):
    """The state of a DLRM. Row i of the k-th table holds 1000 k + i."""
    features, values = {}, {}
    for index, (name, rows) in enumerate(ROWS.items()):
        kind = (
            embedding_spec.SGDOptimizerSpec if name == "s" else embedding_spec.AdagradOptimizerSpec
        )
        table = embedding_spec.TableSpec(
            name=name,
            vocabulary_size=rows,
            embedding_dim=16,
            combiner="sum",
            initializer=jax.nn.initializers.zeros,
            optimizer=kind(0.1),
        )
        features[name] = embedding_spec.FeatureSpec(
            name=name, table_spec=table, input_shape=(batch, 1), output_shape=(batch, 16)
        )
        values[name] = np.repeat(1000 * index + np.arange(rows, dtype="f4")[:, None], 16, 1)
    embedding.auto_stack_tables(features, devices, SHARDS // devices)
    embedding.prepare_feature_specs_for_training(features, devices, SHARDS // devices)
    tables = {name: feature.table_spec for name, feature in features.items()}
    mesh = Mesh(np.array(jax.devices()[:devices]), ("x",))

    def put(array, *spec):
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))

    variables = {}
    for name, array in table_stacking.stack_and_shard_tables(
        tables, values, SHARDS, pad_value=-1.0
    ).items():
        flat = np.asarray(array).reshape(-1, 16)
        member = next(it for it in tables.values() if it.stacked_table_spec.stack_name == name)
        slots = member.optimizer.slot_variables_initializers()
        variables[name] = embedding.EmbeddingVariables(
            put(flat, "x", None), type(slots)(*(put(flat + 0.5, "x", None) for _ in slots))
        )
    boxed = embed.WithSparseCoreLayout(variables, names=("x", None), mesh=mesh)
    dense = {
        "conv": put(
            np.arange(120, dtype="f4").reshape(3, 4, 2, 5), None, "x" if devices == 4 else None
        ),
        "kernel": put(np.arange(48, dtype="f4").reshape(3, 16), None, "x"),
    }
    params = {"params": {"Dense": dense, "Embed": {embed.EMBEDDING_PARAM_NAME: boxed}}}
    optimizer = embed_optimizer.create_optimizer_for_sc_model(params, optax.adagrad(0.1))
    state = {"params": params, "opt_state": optimizer.init(params), "step": put(np.int32(5000))}
    return state, embedding.create_proto_from_feature_specs(features, devices, SHARDS // devices)


def manager(folder, options=None, **keywords):
    return ocp.CheckpointManager(os.path.abspath(folder), options=options, **keywords)


def save():
    state, spec = linen_state(4, 256)
    others = {"sgd": optax.sgd(0.1).init({"w": np.ones(2)}), "config": {"run": "first"}}
    items = {name: ocp.args.PyTreeSave(tree) for name, tree in {"model": state, **others}.items()}
    with manager("dlrm", NAMING, metadata={"run": 7}) as saver:
        saver.save(5000, args=ocp.args.Composite(**items, embedding_spec=ocp.args.ProtoSave(spec)))
    with manager("list") as saver:
        layers = [jax.numpy.ones((10, 4)), jax.numpy.ones(3), jax.numpy.ones(5)]
        saver.save(1, args=ocp.args.StandardSave({"layers": layers}))
    with v1.training.Checkpointer(os.path.abspath("v1")) as saver:
        saver.save_checkpointables(7, {"state": {"w": np.ones((3, 2))}, "more": {"b": np.ones(3)}})


def differing(restored, expected):
    """The leaves that differ. Padding, which is -1, does not count."""
    pairs = zip(jax.tree.leaves_with_path(restored), jax.tree.leaves(expected), strict=True)
    return [
        jax.tree_util.keystr(path)
        for (path, got), want in pairs
        if not np.array_equal(np.where(np.asarray(want) < 0, want, got), want)
    ]


def model_of(folder, args):
    loader = manager(folder, NAMING)
    return loader.restore(loader.latest_step(), args=ocp.args.Composite(model=args))["model"]


def restore():
    found = {}
    for folder, devices, batch in (("same", 4, 256), ("moved", 8, 256), ("regrouped", 8, 262144)):
        state, _ = linen_state(devices, batch)
        restored = model_of(folder, ocp.args.PyTreeRestore(state))
        params, own = (jax.tree.leaves(tree["params"]) for tree in (restored, state))
        found[folder] = {
            "stacks": sorted(
                restored["params"]["params"]["Embed"][embed.EMBEDDING_PARAM_NAME].value
            ),
            "differing": differing(restored, state)
            + differing(model_of(folder, ocp.args.StandardRestore(state)), state),
            "shardings": [
                got.sharding.is_equivalent_to(it.sharding, it.ndim)
                for got, it in zip(params, own, strict=True)
            ],
        }
    moved = manager("moved", NAMING)
    config = moved.restore(5000, args=ocp.args.Composite(config=ocp.args.PyTreeRestore()))
    found["config"], found["metadata"] = config["config"], moved.metadata().custom_metadata
    filled = model_of("filled", ocp.args.PyTreeRestore())
    found["filled"] = {
        "latest": manager("filled", NAMING).latest_step(),
        "step": int(filled["step"]),
        "conv": np.asarray(filled["params"]["params"]["Dense"]["conv"]).ravel().tolist(),
    }
    layers = manager("grown").restore(1, args=ocp.args.StandardRestore())["layers"]
    found["grown"] = [layer.shape for layer in layers]
    return found


def restore_on_two_hosts():
    """Which rows of a stack this process holds, and the first number of each."""
    params = model_of("moved", ocp.args.PyTreeRestore())["params"]["params"]
    table = params["Embed"][embed.EMBEDDING_PARAM_NAME]["value"]["0_1_10"]["table"]
    return {shard.index[0].start: float(shard.data[0, 0]) for shard in table.addressable_shards}


if __name__ == "__main__":
    stage = {"save": save, "restore": restore, "hosts": restore_on_two_hosts}[sys.argv[1]]
    print(json.dumps(stage()))
