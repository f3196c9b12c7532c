"""Ask jax-tpu-embedding about batches and FDO files. A JSON list of cases in, one of answers out.

A case has `devices`, `per_device`, `tables` ({name: [rows, dim]}), `features` ([name, table]),
`stack` and `batches` (for each, a list of samples for each feature). It may have `limits`
({stack: [max ids, max uniques, buffer or null]}), `minibatching`, `hosts`, `publish` (a directory
for the hosts' files, with `format`), `load` (a directory to take the limits from), and `code`
(Python that sets them in `feature_specs`).
"""

import json
import sys
from unittest import mock

import jax
import numpy as np
from jax_tpu_embedding.sparsecore.lib.fdo import csv_file_fdo_client, file_fdo_client
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

CLIENTS = {"npz": file_fdo_client.NPZFileFDOClient, "csv": csv_file_fdo_client.CSVFileFDOClient}
ROOMY = 512


def ragged(samples):
    rows = np.empty(len(samples), object)
    for index, ids in enumerate(samples):
        rows[index] = np.array(ids, np.int32)
    return rows


def feature_specs(case):
    size, devices, per_device = len(case["batches"][0][0]), case["devices"], case["per_device"]
    tables = {
        name: embedding_spec.TableSpec(
            name=name,
            vocabulary_size=rows,
            embedding_dim=dim,
            combiner="sum",
            initializer=jax.nn.initializers.zeros,
            optimizer=embedding_spec.SGDOptimizerSpec(),
        )
        for name, (rows, dim) in case["tables"].items()
    }
    specs = [
        embedding_spec.FeatureSpec(
            name=name,
            table_spec=tables[table],
            input_shape=(size, 1),
            output_shape=(size, tables[table].embedding_dim),
        )
        for name, table in case["features"]
    ]
    if case["stack"] == "auto":
        embedding.auto_stack_tables(specs, devices, per_device)
    embedding.prepare_feature_specs_for_training(specs, devices, per_device)
    if "code" in case:
        exec(case["code"], {"feature_specs": specs})
    else:
        embedding.update_preprocessing_parameters(specs, limits_of(case, specs), per_device)
    return specs


def limits_of(case, specs):
    if "load" in case:
        return CLIENTS[case["format"]](case["load"]).load()
    limits = embedding.SparseDenseMatmulInputStats({}, {})
    for stack in embedding.get_stacked_table_specs(specs):
        ids, uniques, buffer = case["limits"][stack] if "limits" in case else (ROOMY, ROOMY, None)
        limits.max_ids_per_partition[stack] = ids
        limits.max_unique_ids_per_partition[stack] = uniques
        if buffer:
            limits.set_required_buffer_size_per_device(stack, buffer, case["per_device"])
    return limits


def preprocess(case, specs, batch, host):
    hosts = case.get("hosts", 1)
    share = len(batch[0]) // hosts
    return embedding.preprocess_sparse_dense_matmul_input(
        [ragged(samples[host * share : (host + 1) * share]) for samples in batch],
        None,
        specs,
        case["devices"] // hosts,
        case["devices"],
        num_sc_per_device=case["per_device"],
        allow_id_dropping=True,
        enable_minibatching=case.get("minibatching", False),
    )


def answer(case):
    try:
        specs = feature_specs(case)
    except AssertionError as error:
        return {"refused": str(error)}
    if "publish" in case:
        for host in range(case["hosts"]):
            client = CLIENTS[case["format"]](case["publish"])
            for batch in case["batches"]:
                client.record(preprocess(case, specs, batch, host)[1])
            with mock.patch.object(jax, "process_index", return_value=host):
                client.publish()
        return None
    stacks = {}
    for name, spec in embedding.get_stacked_table_specs(specs).items():
        limits = [spec.max_ids_per_partition, spec.max_unique_ids_per_partition]
        stacks[name] = {"limits": limits, "batches": []}
        stacks[name]["buffer"] = spec.suggested_coo_buffer_size_per_device
    for batch in case["batches"]:
        prepared, stats = preprocess(case, specs, batch, 0)
        for name, found in stacks.items():
            found["batches"].append(
                {
                    "ids": stats.max_ids_per_partition[name].tolist(),
                    "uniques": stats.max_unique_ids_per_partition[name].tolist(),
                    "buffers": stats.required_buffer_size_per_sc[name].tolist(),
                    "dropped": int(stats.id_drop_counters[name]),
                    "minibatches": int(prepared.num_minibatches[0]),
                }
            )
    return stacks


json.dump([answer(case) for case in json.load(sys.stdin)], sys.stdout)
