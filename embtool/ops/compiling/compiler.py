"""Giving models to the compiler's process, and putting its answers in plain words."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from embtool.errors import BadInput, SystemFailure, listed, log
from embtool.layout.memory import StackDemand
from embtool.layout.topology import Topology
from embtool.ops.compiling import child
from embtool.tables.table import Table
from embtool.units import round_up

PYTHON = "EMBTOOL_TPU_PYTHON"
OFFLINE = {
    # Without these, libtpu asks a cloud metadata server what it runs on.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5p-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "JAX_PLATFORMS": "cpu",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    # No chip is opened, so a trainer or another compile need not be locked out.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}
_STAND_INS = ("sgd", "adagrad", "adagrad_momentum")  # By their number of slots.
_HBM = re.compile(r"E1000.*?\(([\d.]+)([GT])\) exceeds available HBM \(([\d.]+)G\)")


@dataclass(frozen=True)
class Model:
    """The stacks on a slice, each as its tables and what a step asks of it."""

    topology: Topology
    stacks: Sequence[tuple[Sequence[Table], StackDemand]]
    batch_size: int | None
    minibatching: bool


@dataclass(frozen=True)
class Verdict:
    """The bytes that the compiled step needs of a device, or else why it was refused."""

    size: int | None = None
    reason: str | None = None


def compile_models(models: Sequence[Model]) -> list[Verdict]:
    if not models:
        return []
    answers = _ask([_job(model) for model in models])
    _warn_of_stand_ins(models)
    return [
        Verdict(answer["bytes"]) if "bytes" in answer else Verdict(reason=_reason(model, answer))
        for model, answer in zip(models, answers, strict=True)
    ]


def _ask(jobs: Sequence[child.Job]) -> list[child.Answer]:
    """In a process of its own, since the compiler may abort, and needs its own environment."""
    python = os.environ.get(PYTHON) or sys.executable
    try:
        done = subprocess.run(
            [python, "-P", child.__file__],
            input=json.dumps(jobs),
            env={**os.environ, **OFFLINE},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise BadInput(f"{PYTHON} names {python}, which cannot be run: {error.strerror}.") from None
    if done.returncode == child.NOT_INSTALLED:
        raise BadInput(
            "--compile needs the TPU compiler: pip install 'embtool[tpu]', on Linux with "
            f"Python 3.12 or newer, or set {PYTHON} to a Python that has it."
        )
    lines = [line for line in done.stdout.splitlines() if line.startswith(child.ANSWER)]
    if len(lines) < len(jobs):
        said = done.stderr.strip().splitlines() or [f"exit code {done.returncode}"]
        cause = next((line for line in said if re.match(r"F\d{4} ", line)), said[-1])
        raise SystemFailure(f"the TPU compiler's process failed: {cause[:500]}")
    return [json.loads(line.removeprefix(child.ANSWER)) for line in lines]


def _job(model: Model) -> child.Job:
    topology = model.topology
    return {
        "generation": topology.generation.name,
        "shape": topology.shape,
        "sparsecores_per_device": topology.generation.sparsecores_per_device,
        "minibatching": model.minibatching,
        "stacks": [_stack_job(tables, demand, model) for tables, demand in model.stacks],
    }


def _stack_job(tables: Sequence[Table], demand: StackDemand, model: Model) -> child.StackJob:
    samples = [
        [feature.samples for feature in table.features] or [model.batch_size or 1]
        for table in tables
    ]
    if (more := demand.samples - sum(map(sum, samples))) > 0:  # A log had further columns.
        samples[0].append(more)
    shards = model.topology.sparsecores
    return {
        "tables": [
            {"rows": table.rows, "dim": table.dim, "samples": [round_up(n, shards) for n in counts]}
            for table, counts in zip(tables, samples, strict=True)
        ],
        "optimizer": _optimizer(max(tables, key=lambda table: len(table.slots))),
        "max_ids": demand.max_ids_per_partition,
        "max_uniques": demand.max_unique_ids_per_partition,
        "buffer": demand.buffer_size,
    }


def _optimizer(table: Table) -> str:
    """The table's own if the library has it, else one with as many slots."""
    if table.optimizer and table.optimizer.name in child.OPTIMIZERS:
        return table.optimizer.name
    if len(table.slots) >= len(_STAND_INS):
        raise BadInput(
            f"table {table.name!r} cannot be compiled: no optimizer of jax-tpu-embedding has "
            f"{len(table.slots)} slots. Choose another with --optimizer."
        )
    return _STAND_INS[len(table.slots)]


def _warn_of_stand_ins(models: Sequence[Model]) -> None:
    tables = [table for group, _ in models[0].stacks for table in group]
    pairs = {table.optimizer.name: _optimizer(table) for table in tables if table.optimizer}
    for own, used in pairs.items():
        if own != used:
            log.warning(f"jax-tpu-embedding has no {own}, so {used} is compiled in its place")
    if narrow := [table.name for table in tables if table.dtype.name != "float32"]:
        log.warning(f"jax-tpu-embedding trains float32, so that is compiled for {listed(narrow)}")
    for model in models:
        size, shards = model.batch_size, model.topology.sparsecores
        if size is None or size % shards:
            log.warning(
                f"{model.topology.name} is compiled with a batch of {round_up(size or 1, shards)}. "
                f"Pass a --batch-size that its {shards} SparseCores can share equally"
            )


def _reason(model: Model, answer: child.Answer) -> str:
    words = answer["refusal"]
    if "HBM per tensor" in words:
        return "the compiler refuses an array for its size."
    if "Unable to cast" in words:
        return "jax-tpu-embedding refuses a number beyond 32 bits."
    if hbm := _HBM.search(words):
        return (
            f"the compiler needs {hbm[1]} {hbm[2]}iB of a device's HBM, and has {hbm[3]} GiB. "
            "Take a larger slice, or lower the limits or the batch size."
        )
    if overflow := child.SCRATCHPAD.search(words):
        return (
            f"the limits {overflow[1]}/{overflow[2]} overflow a SparseCore's scratchpad. "
            + _lower_limits(model, answer)
        )
    return f"the compiler refuses it: {words[:500]}"


def _lower_limits(model: Model, answer: child.Answer) -> str:
    if "lowered" not in answer:
        return "Lower limits alone do not help: take a larger slice, or try --stack none."
    changes = [
        f"{ids}/{uniques} for stack {demand.stack!r}"
        for (_, demand), (ids, uniques) in zip(model.stacks, answer["lowered"], strict=True)
        if ids != demand.max_ids_per_partition
    ]
    return (
        f"It compiles with minibatching and the limits {listed(changes)}. A hot id can exceed "
        "those in any minibatch, so try them with fdo scan --max-ids and --max-uniques."
    )
