"""Compile the lookup and update of whole models with jax-tpu-embedding. Nothing is executed.

This is a script. It imports nothing of embtool, so that any Python with the compiler can run it.
It reads a JSON list of jobs from stdin, and prints a line with the answer to each.
"""

import importlib.util
import json
import re
import sys
from collections.abc import Mapping
from typing import Any, TypedDict

ANSWER = "embtool answer: "  # The compiler may print lines of its own.
NOT_INSTALLED = 3
SCRATCHPAD = re.compile(r"E3001.*?max_nz_per_row = (\d+), max_unique_nz_per_row = (\d+)")
_LEAST_LIMIT = 8
_MOST_MINIBATCHES = 64
OPTIMIZERS = {
    "sgd": "SGDOptimizerSpec",
    "adagrad": "AdagradOptimizerSpec",
    "adagrad_momentum": "AdagradMomentumOptimizerSpec",
    "adam": "AdamOptimizerSpec",
    "ftrl": "FTRLOptimizerSpec",
    "f2a": "F2AOptimizerSpec",
    "laprop": "LaPropOptimizerSpec",
}


class TableJob(TypedDict):
    rows: int
    dim: int
    samples: list[int]  # Of each feature, in the global batch.


class StackJob(TypedDict):
    tables: list[TableJob]
    optimizer: str
    max_ids: int
    max_uniques: int
    buffer: int


class Job(TypedDict):
    generation: str
    shape: list[int]  # In chips.
    sparsecores_per_device: int
    minibatching: bool
    stacks: list[StackJob]


class Answer(TypedDict, total=False):
    """The bytes that a device needs, or the compiler's own words.

    lowered: for each stack, limits that compile with minibatching, if the job's were too high.
    """

    bytes: int
    refusal: str
    lowered: list[tuple[int, int]]


def _features(job: Job, devices: int) -> list[Any]:
    import jax
    from jax_tpu_embedding.sparsecore.lib.nn import embedding_spec as specs
    from jax_tpu_embedding.sparsecore.lib.nn import table_stacking

    features = []
    for number, stack in enumerate(job["stacks"]):
        own = []
        for place, table in enumerate(stack["tables"]):
            spec = specs.TableSpec(
                name=f"table{number}x{place}",
                vocabulary_size=table["rows"],
                embedding_dim=table["dim"],
                initializer=jax.nn.initializers.zeros,
                optimizer=getattr(specs, OPTIMIZERS[stack["optimizer"]])(),
                combiner="sum",  # A combiner changes only the weights that the host prepares.
            )
            own += [
                specs.FeatureSpec(
                    name=f"{spec.name}x{index}",
                    table_spec=spec,
                    input_shape=(samples, 1),
                    output_shape=(samples, table["dim"]),
                )
                for index, samples in enumerate(table["samples"])
            ]
        names = list(dict.fromkeys(feature.table_spec.name for feature in own))
        table_stacking.stack_tables(
            own, names, devices, job["sparsecores_per_device"], stack_name=f"stack{number}"
        )
        # The library aborts on a larger buffer, which lowered limits could lead to.
        most = stack["max_ids"] * devices * job["sparsecores_per_device"] ** 2 * _MOST_MINIBATCHES
        limited = own[0].table_spec.stacked_table_spec.replace(
            max_ids_per_partition=stack["max_ids"],
            max_unique_ids_per_partition=stack["max_uniques"],
            suggested_coo_buffer_size_per_device=min(stack["buffer"], most),
        )
        for feature in own:
            feature.table_spec.stacked_table_spec = limited
        features += own
    return features


def _compile(job: Job) -> Answer:
    import jax
    import numpy as np
    from jax.experimental.topologies import get_topology_desc
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    from jax_tpu_embedding.sparsecore.lib.nn import embedding
    from jax_tpu_embedding.sparsecore.utils import utils

    name = f"{job['generation']}:{'x'.join(map(str, job['shape']))}"
    host = [1, 1, 1] if max(job["shape"]) == 1 else [2, 2, 1]
    devices = get_topology_desc(name, "tpu", chips_per_host_bounds=host).devices
    mesh, count, by_rows = Mesh(np.array(devices), ("x",)), len(devices), PartitionSpec("x")
    features = _features(job, count)
    options = {
        "global_device_count": count,
        "num_sc_per_device": job["sparsecores_per_device"],
        "enable_minibatching": job["minibatching"],
    }

    def shaped(shape: tuple[int, ...], dtype: object) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, by_rows))

    def step(ids: object, variables: Mapping[str, object]) -> object:
        found = embedding.tpu_sparse_dense_matmul(ids, variables, features, **options)
        # The activations stand in for their gradients, which a dense model would give.
        return embedding.tpu_sparse_dense_matmul_grad(found, ids, variables, features, **options)

    form, variables = utils.embedding_table_format(mesh, PartitionSpec("x", None)), {}
    for stack in embedding.get_stacked_table_specs(features).values():
        shape = (stack.stack_vocab_size, stack.stack_embedding_dim)
        array = jax.ShapeDtypeStruct(shape, np.float32, sharding=form)
        slots = stack.optimizer.slot_variables_initializers()
        variables[stack.stack_name] = embedding.EmbeddingVariables(
            array, type(slots)(*[array] * len(slots))
        )
    sharded = jax.shard_map(step, mesh=mesh, in_specs=by_rows, out_specs=by_rows, check_vma=False)
    jitted = jax.jit(sharded, donate_argnums=1, out_shardings=form)
    try:
        ids = embedding.eval_preprocess_sparse_dense_matmul_input_shape(features, count, **options)
        lowered = jitted.lower(jax.tree.map(lambda x: shaped(x.shape, x.dtype), ids), variables)
        memory: Any = lowered.compile().memory_analysis()
    except RuntimeError as error:  # The compiler's, or the library's.
        return {"refusal": " ".join(str(error).split())}
    return {"bytes": memory.argument_size_in_bytes + memory.temp_size_in_bytes}


def _answer(job: Job) -> Answer:
    """Where limits overflow the scratchpad, halve them until they compile. A refusal is quick."""
    first = last = _compile(job)
    while overflow := SCRATCHPAD.search(last.get("refusal", "")):
        limits = int(overflow[1]), int(overflow[2])
        refused = [it for it in job["stacks"] if (it["max_ids"], it["max_uniques"]) == limits]
        if not refused or limits[0] <= _LEAST_LIMIT:
            break
        for stack in refused:
            stack["max_ids"] = limits[0] // 2
            stack["max_uniques"] = min(limits[1], stack["max_ids"])
        job["minibatching"] = True
        last = _compile(job)
    if "refusal" in first and "bytes" in last:
        first["lowered"] = [(stack["max_ids"], stack["max_uniques"]) for stack in job["stacks"]]
    return first


def main() -> None:
    if not all(map(importlib.util.find_spec, ("libtpu", "jax_tpu_embedding"))):
        sys.exit(NOT_INSTALLED)
    for job in json.load(sys.stdin):
        print(f"\n{ANSWER}{json.dumps(_answer(job))}", flush=True)


if __name__ == "__main__":
    main()
