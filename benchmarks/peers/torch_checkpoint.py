"""Save row-wise tables with Adagrad's state under TorchRec's keys. Usage: PATH RANKS DIM ROWS..."""

import multiprocessing
import os
import sys
import tempfile

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

path, ranks, dim, *sizes = sys.argv[1], *map(int, sys.argv[2:])


def save(rank, meeting):
    dist.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=ranks)
    torch.manual_seed(rank)
    by_rows = ChunkShardingSpec(0, [f"rank:{number}/cpu" for number in range(ranks)])
    model, state = {"top.weight": torch.ones(256, 256)}, {}
    for number, rows in enumerate(sizes):
        key = f"sparse.embedding_bags.t{number}.weight"
        model[key] = sharded_tensor.rand(by_rows, rows, dim)
        state[key] = {f"t{number}.momentum1": sharded_tensor.rand(by_rows, rows, dim)}
    dcp.save({"model": model, "optimizer": {"state": state}}, checkpoint_id=path)


with tempfile.TemporaryDirectory() as folder:
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=save, args=(n, folder), daemon=True) for n in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0
