"""The same steps of gradients in every form of file."""

import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import save_file

import embtool
from tests.support.update_model import random_steps

ROWS, DIM = 30, 4
STEPS = {"a": random_steps(ROWS, DIM, 3, 9, seed=1), "b": random_steps(ROWS, DIM, 2, 5, seed=2)}
ARRAYS = {
    f"{name}/{key}": STEPS[name][at] for name in STEPS for at, key in enumerate(("ids", "grads"))
}
RECORDS = [
    {"step": 10 * step, "table": name, "id": int(ids[step, at]), "grad": grads[step, at].tolist()}
    for step in range(3)
    for at in range(9)
    for name, (ids, grads) in STEPS.items()
    if step < len(ids) and at < ids.shape[1]
]


def write_h5(path):
    with h5py.File(path, "w") as file:
        for key, values in ARRAYS.items():
            file[key] = values


def write_json(path, records=RECORDS):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_csv(path):
    lines = [
        f"{r['table']},{r['id']},{r['step']},{','.join(map(repr, r['grad']))}" for r in RECORDS
    ]
    Path(path).write_text("\n".join(["table,id,step,g0,g1,g2,g3", *lines]))


def write_arrow(path, new=pa.ipc.new_stream, records=RECORDS):
    table = pa.Table.from_pylist(records)
    with new(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=5)


def write_parquet(path, grad=None):
    table = pa.Table.from_pylist(RECORDS)
    table = table.set_column(1, "table", table["table"].dictionary_encode())
    table = table.set_column(3, "grad", table["grad"].cast(grad or table["grad"].type))
    pq.write_table(table, path, row_group_size=7)


def write_wide_parquet(path):
    rows = [{**r, "grad": None, **{f"g{at}": r["grad"][at] for at in range(DIM)}} for r in RECORDS]
    pq.write_table(pa.Table.from_pylist(rows).drop_columns("grad"), path)


WRITERS = {
    "npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "h5": write_h5,
    "safetensors": lambda path: save_file(ARRAYS, path),
    "jsonl": write_json,
    "by-table.jsonl": lambda path: write_json(path, sorted(RECORDS, key=lambda r: r["table"])),
    "csv": write_csv,
    "parquet": write_parquet,
    "fixed.parquet": lambda path: write_parquet(path, pa.list_(pa.float32(), DIM)),
    "wide.parquet": write_wide_parquet,
    "arrows": write_arrow,
    "arrow": lambda path: write_arrow(path, pa.ipc.new_file),
}


def create(path, *names, optimizer="sgd"):
    shapes = [f"{name}:{ROWS}:{DIM}" for name in names]
    embtool.create(path, shapes, optimizer=optimizer, settings={"lr": 1}, init="zeros")
