"""PyTorch and TorchRec save and restore checkpoints. Usage: SCRIPT JOBS.json, in the jobs' folder.

Jobs and their results are as in jax_trainers.py. Ranks meet through a file, and talk on loopback.
"""

import json
import multiprocessing
import os
import sys
import tempfile

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

FUSED = {"adagrad": torch.optim.Adagrad, "rowwise_adagrad": RowWiseAdagrad}


class Ranker(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        configs = [
            torchrec.EmbeddingBagConfig(rows, dim, name, feature_names=[name])
            for name, (rows, dim, *_) in tables.items()
        ]
        self.sparse = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.top = torch.nn.Linear(sum(config.embedding_dim for config in configs), 1)

    def forward(self, ids):
        values = torch.cat(list(ids.values()))
        bags = torchrec.KeyedJaggedTensor(list(ids), values, lengths=torch.ones_like(values))
        rows = self.sparse(bags).to_dict()
        return rows, self.top(torch.cat([rows[name] for name in ids], 1))


def sharded(tables, world):
    """A table is [rows, dim, optimizer, sharding]."""
    model, sharder = Ranker(tables), EmbeddingBagCollectionSharder()
    ways = {
        "table": sharding_plan.table_wise(rank=world - 1),
        "row": sharding_plan.row_wise(),
        "column": sharding_plan.column_wise(ranks=[1, 0]),
        "replica": sharding_plan.data_parallel(),
    }
    for name, (_, _, rule, _) in tables.items():
        weights = model.sparse.embedding_bags[name].parameters()
        _apply_optimizer_in_backward(FUSED[rule], weights, {"lr": 0.1, "eps": 1e-8})
    plan = sharding_plan.construct_module_sharding_plan(
        model.sparse,
        {name: ways[table[3]] for name, table in tables.items()},
        sharder=sharder,
        local_size=world,
        world_size=world,
        device_type="cpu",
    )
    model = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )
    rest = dict(in_backward_optimizer_filter(model.named_parameters()))
    dense = KeyedOptimizerWrapper(rest, lambda weights: torch.optim.Adagrad(weights, 0.1))
    return model, CombinedOptimizer([model.fused_optimizer, dense])


def accumulators_in(optimizer):
    """Each table's whole state, from the memory of all ranks."""
    own = []
    for key, states in optimizer.state_dict()["state"].items():
        name = key.split(".")[-2]
        if "embedding_bags" in key and "sum" in states:
            own.append((name, states["sum"].shape, (0, 0), states["sum"].numpy()))
        elif (state := states.get(f"{name}.momentum1")) is not None:
            shards = state.local_shards()
            own += [(name, state.shape, s.metadata.shard_offsets, s.tensor.numpy()) for s in shards]
    gathered, whole = [None] * dist.get_world_size(), {}
    dist.all_gather_object(gathered, own)
    for name, shape, offsets, values in (shard for shards in gathered for shard in shards):
        array = whole.setdefault(f"{name}/accumulators", np.full(tuple(shape), np.nan, "f4"))
        array[tuple(map(slice, offsets, np.add(offsets, values.shape)))] = values
    return whole


def as_rank(rank, meeting, out, path, tables, world, save, steps=0):
    os.environ.update(LOCAL_WORLD_SIZE=str(world), LOCAL_RANK=str(rank))
    dist.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=world)
    torch.manual_seed(world * 10 + rank)
    model, optimizer = sharded(tables, world)
    for _ in range(steps):
        _, scores = model({name: torch.randint(it[0], (4,)) for name, it in tables.items()})
        optimizer.zero_grad()
        ((scores - 1) ** 2).sum().backward()
        optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    if save:
        dcp.save(state, checkpoint_id=path)
    else:
        dcp.load(state, checkpoint_id=path)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    every_id = torch.arange(max(table[0] for table in tables.values()))
    with torch.no_grad():
        rows, _ = model({name: every_id % table[0] for name, table in tables.items()})
    held = {f"{name}/parameters": rows[name][: it[0]].numpy() for name, it in tables.items()}
    held |= accumulators_in(optimizer) | {"other/top": model.state_dict()["top.weight"].numpy()}
    if rank == 0:
        np.savez(out, **held)
    dist.barrier()


def run_torchrec(out, world, **options):
    with tempfile.TemporaryDirectory() as meeting:
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=as_rank,
                args=(rank, meeting, out),
                kwargs={"world": world, **options},
                daemon=True,
            )
            for rank in range(world)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(300)
            assert rank.exitcode == 0


PLAIN = {
    "adagrad": lambda weights: torch.optim.Adagrad(weights, 0.1, initial_accumulator_value=0.2),
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.1, (0.8, 0.9), weight_decay=0.3),
    "sparse_adam": lambda weights: torch.optim.SparseAdam(weights, 0.1, eps=0.01),
    "momentum": lambda weights: torch.optim.SGD(weights, 0.1, 0.5, nesterov=True),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, 0.1, momentum=0.5, centered=True),
    "adadelta": lambda weights: torch.optim.Adadelta(weights, 0.5),
}
ODD = {
    "mask": torch.tensor([[True, False], [False, True]]).T,
    "tiny": torch.arange(6).to(torch.float8_e4m3fn),
    "wide": torch.arange(4).to(torch.uint16),
    "none": torch.zeros(0, 3),
}


def run_plain(out, rule, path, save):
    """One `nn.Embedding`. It ends by taking the step in `step.npz` twice."""
    torch.manual_seed(int(save))
    model = torch.nn.ModuleDict({"emb": torch.nn.Embedding(9, 4, sparse="sparse" in rule)})
    optimizer = PLAIN[rule](model.parameters())

    def step(ids, grads):
        optimizer.zero_grad()
        model["emb"](torch.as_tensor(ids)).backward(torch.as_tensor(grads))
        optimizer.step()

    def weights():
        return model["emb"].weight.detach().numpy().copy()

    step([1, 2, 7], torch.randn(3, 4))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "notes": ("a", 1)}
    state["odd"] = ODD if save else {key: torch.zeros_like(it) for key, it in ODD.items()}
    if save:
        torch.save(state, f"{path}.pt")
        torch.save(model, f"{path}.module.pt", pickle_protocol=4)
        dcp.save(state, checkpoint_id=path, no_dist=True, use_collectives=rule != "adamw")
    elif path.endswith(".pt"):
        state = torch.load(path, weights_only=True, mmap=True)
    else:
        # Under a key that is a number, `dcp.load` would misplace what is no tensor.
        own = state["optimizer"]["state"]
        own["0"] = own.pop(0)
        dcp.load(state, checkpoint_id=path, no_dist=True)
        own[0] = own.pop("0")
    for key, values in ODD.items():
        assert state["odd"][key].dtype == values.dtype
        assert state["odd"][key].tolist() == values.tolist()
    assert state["notes"] == ("a", 1)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    held = {"before": weights()}
    step(**np.load("step.npz"))
    held["after"] = weights()
    step(**np.load("step.npz"))
    np.savez(out, **held, later=weights())


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        for out, (function, options) in json.load(file).items():
            globals()[function](out, **options)
