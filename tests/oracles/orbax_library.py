"""jax-tpu-embedding and Orbax at work on the models of orbax_models.py, in their own Python.

write FILE: save each model of a JSON file to the directory of its name.
check FILE: restore `<name>.out` as the trainer would on the model's target. Prints the faults.
stack FILE: print each model's specs, for its source and its target.
fixtures DIR: write the archives that the default tests read.
"""

import json
import os
import sys
import tarfile
import tempfile
import traceback
from pathlib import Path
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=16 --xla_backend_optimization_level=0"
)

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax_tpu_embedding.sparsecore.lib.nn import embedding, table_stacking
from jax_tpu_embedding.sparsecore.lib.nn import embedding_spec as specs
from jax_tpu_embedding.sparsecore.lib.proto.embedding_spec_pb2 import EmbeddingSpecProto
from jax_tpu_embedding.sparsecore.utils import utils
from orbax_models import FIXTURE_MODELS, SLOTS, STEP, values

ZEROS = jax.nn.initializers.zeros
OPTIMIZERS = {
    "sgd": specs.SGDOptimizerSpec(0.5),
    "adagrad": specs.AdagradOptimizerSpec(0.02, initial_accumulator_value=0.3),
    "adagrad_momentum": specs.AdagradMomentumOptimizerSpec(0.03, momentum=0.8, use_nesterov=True),
    "adam": specs.AdamOptimizerSpec(0.004, beta_1=0.7),
    "ftrl": specs.FTRLOptimizerSpec(0.05, l1_regularization_strength=0.125),
    "f2a": specs.F2AOptimizerSpec(0.06, rho=0.25),
    "laprop": specs.LaPropOptimizerSpec(0.007),
    "custom": specs.CustomOptimizerSpec(
        learning_rate=0.25,
        custom_computation_fn=lambda g, w, a, b, lr: (w - lr * g, a, b),
        slot_variable_initializers_tuple=(ZEROS, ZEROS),
    ),
    "as_rmsprop": specs.AdagradMomentumOptimizerSpec(
        0.5, momentum=0.25, beta2=0.75, epsilon=0.001, initial_accumulator_value=1.0
    ),
}
TREES = {
    "nnx": ("embedding_layer", "embedding_table", "value"),
    "linen": ("params", "embed", "sc_embedding_variables"),
    "plain": (),
    "pmap": ("tables",),
}


def features_of(model, devices, cores, batch):
    features = []
    for item in model["tables"]:
        table = specs.TableSpec(
            name=item["name"],
            vocabulary_size=item["rows"],
            embedding_dim=item["dim"],
            initializer=ZEROS,
            optimizer=OPTIMIZERS[item.get("spec", item["optimizer"])],
            combiner="sum",
            max_ids_per_partition=96,
            max_unique_ids_per_partition=48,
        )
        features += [
            specs.FeatureSpec(
                name=name,
                table_spec=table,
                input_shape=(batch * n, 1),
                output_shape=(batch * n, item["dim"]),
            )
            for name, n in item["features"]
        ]
    if model.get("features") == "dict":
        features = {feature.name: feature for feature in features}
    if model["stacks"] == "auto":
        embedding.auto_stack_tables(features, devices, cores)
    else:
        for stack in model["stacks"]:
            table_stacking.stack_tables(
                features,
                stack["tables"],
                devices,
                cores,
                stack.get("rotation"),
                stack_name=stack["name"],
            )
    embedding.prepare_feature_specs_for_training(features, devices, cores)
    return features


def variables_of(model, features, devices, cores):
    """Each stack's arrays on its devices, with NaN for padding."""
    tables, variables = embedding.get_table_specs(features), {}
    sharding = jax.NamedSharding(
        jax.sharding.Mesh(jax.devices()[:devices], "device"), jax.P("device")
    )
    kinds = {item["name"]: item["optimizer"] for item in model["tables"]}
    for stack in {table.setting_in_stack.stack_name for table in tables.values()}:
        members = {n: t for n, t in tables.items() if t.setting_in_stack.stack_name == stack}
        first, arrays = next(iter(members)), []
        for part in range(1 + len(SLOTS[kinds[first]])):
            logical = {name: values(model, name, part) for name in members}
            array = np.asarray(
                table_stacking.stack_and_shard_tables(members, logical, devices * cores)[stack]
            )
            shape = (devices,) * (model["tree"] == "pmap") + (-1, array.shape[-1])
            arrays.append(jax.device_put(array.reshape(shape), sharding))
        form = jax.tree.structure(members[first].optimizer.slot_variables_initializers())
        variables[stack] = embedding.EmbeddingVariables(arrays[0], form.unflatten(arrays[1:]))
    return variables


def state_of(model, where):
    features = features_of(model, *model[where])
    tree = variables_of(model, features, *model[where][:2])
    for key in reversed(TREES[model["tree"]]):
        tree = {key: tree}
    optimizer = {"step": {"value": jnp.asarray(np.uint32(model.get("step", STEP)))}}
    if model.get("dense", True):
        kernel = np.arange(24).reshape(4, 6)
        tree["dense"] = [jnp.asarray(kernel.astype("f4")), jnp.asarray(kernel.astype(jnp.bfloat16))]
        optimizer |= {"mu": kernel / 7, "key": jax.random.key(3), "epoch": 2, "empty": None}
    proto = embedding.create_proto_from_feature_specs(features, *model[where][:2])
    return {"model": tree, "optimizer": optimizer}, proto


def write(model, path):
    trees, proto = state_of(model, "source")
    options = {"use_ocdbt": model["ocdbt"], "use_zarr3": model.get("zarr3", False)}
    handlers = {item: ocp.PyTreeCheckpointHandler(**options) for item in trees}
    handlers |= {
        "embedding_spec": ocp.ProtoCheckpointHandler(),
        "data": ocp.JsonCheckpointHandler(),
    }
    chunking = ocp.SaveArgs(chunk_byte_size=model.get("chunk_bytes"))
    items = {
        item: ocp.args.PyTreeSave(tree, save_args=jax.tree.map(lambda _: chunking, tree))
        for item, tree in trees.items()
    }
    with ocp.CheckpointManager(path.resolve(), item_handlers=handlers) as manager:
        items |= {"embedding_spec": ocp.args.ProtoSave(proto), "data": ocp.args.JsonSave({"at": 5})}
        manager.save(STEP, args=ocp.args.Composite(**items))


def manager_of(path):
    from jax_tpu_embedding.sparsecore.lib.flax.nnx import checkpoint_utils

    options = ocp.CheckpointManagerOptions(read_only=True)
    return checkpoint_utils.create_checkpoint_manager(cp_path=path.resolve(), cp_options=options)


def blank(leaf):
    if isinstance(leaf, jax.Array):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
    return leaf * 0


def assert_same(restored, expected):
    assert jax.tree.structure(restored) == jax.tree.structure(expected)
    for got, wanted in zip(*map(jax.tree.leaves, (restored, expected)), strict=True):
        if isinstance(wanted, jax.Array) and jnp.issubdtype(wanted.dtype, jax.dtypes.prng_key):
            got, wanted = jax.random.key_data(got), jax.random.key_data(wanted)
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert not np.isnan(got).any()
        np.testing.assert_array_equal(got[wanted == wanted], wanted[wanted == wanted])


def check(model, path):
    trees, proto = state_of(model, "target")
    items = {item: ocp.args.StandardRestore(jax.tree.map(blank, t)) for item, t in trees.items()}
    with manager_of(path) as manager:
        items["embedding_spec"] = ocp.args.ProtoRestore(EmbeddingSpecProto)
        restored = manager.restore(model.get("step", STEP), args=ocp.args.Composite(**items))
    assert_same({item: restored[item] for item in trees}, trees)
    for spec in (proto, restored["embedding_spec"]):
        for stack in spec.stacked_table_specs:
            stack.max_ids_per_partition = stack.max_unique_ids_per_partition = 0
            for table in stack.table_specs if not model.get("dense", True) else ():
                table.combiner = ""
    assert restored["embedding_spec"] == proto, f"{restored['embedding_spec']}\nis not\n{proto}"
    if model.get("trainer"):
        check_trainer(model, path, trees["model"]["embedding_layer"]["embedding_table"]["value"])


def check_trainer(model, path, expected):
    """The library's own restore into a real NNX model, and its converter."""
    from flax import nnx  # Slow to import, and only this needs it.
    from jax_tpu_embedding.sparsecore.lib.flax.nnx import checkpoint_utils, embed

    devices, cores, _ = model["target"]
    mesh, trainer = jax.sharding.Mesh(jax.devices()[:devices], "device"), nnx.Module()
    with (
        mock.patch.object(utils, "num_sparsecores_per_device", return_value=cores),
        jax.set_mesh(mesh),
    ):
        features = features_of(model, *model["target"])
        trainer.embedding_layer = embed.SparseCoreEmbed(features, "device", mesh, nnx.Rngs(0))
        optimizer = embed.PartitionedOptimizer(trainer, optax.sgd(0.1))
        checkpoint_utils.restore_checkpoint(
            input_checkpoint_path=path.resolve(), model=trainer, optimizer=optimizer
        )
    assert_same(trainer.embedding_layer.embedding_table.get_value(), expected)
    checkpoint_utils.convert_cross_topology_checkpoint(
        input_checkpoint_path=path.resolve(),
        output_checkpoint_path=path.with_suffix(".flat").resolve(),
    )


def spec_texts(model):
    slices = (model["source"], model["target"])
    return [
        str(embedding.create_proto_from_feature_specs(features_of(model, *item), *item[:2]))
        for item in slices
    ]


def write_fixtures(folder):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    for name, model in FIXTURE_MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            write(model, Path(scratch))
            for mark in Path(scratch).rglob("commit_success.txt"):
                mark.write_text("")  # It holds the scratch directory's name.
            with tarfile.open(folder / f"{name}.tgz", "w:gz") as archive:
                archive.add(Path(scratch, str(STEP)), str(STEP), filter=anonymous)


def main(mode, path):
    if mode == "fixtures":
        return write_fixtures(path)
    if mode == "stack":
        return print(
            json.dumps({name: spec_texts(m) for name, m in json.loads(path.read_text()).items()})
        )
    faults = {}
    for name, model in json.loads(path.read_text()).items():
        try:
            if mode == "write":
                write(model, path.parent / name)
            else:
                check(model, path.parent / f"{name}.out")
        except Exception:
            faults[name] = traceback.format_exc()
    return print(json.dumps(faults))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
