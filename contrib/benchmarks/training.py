#!/usr/bin/env python3
"""Times PyTorch on whichever NCCL library is loaded, with all ranks on one GPU under MPS.

usage: torchrun --nproc-per-node RANKS training.py [BACKEND...]

It prints the time of a bf16 transformer's training step under DDP and under FSDP2, whose losses it
checks against one process's. Then it times a matrix product beside all-reduces that are waiting.
With backends it times only the steps, with a model for each, in turns. Models differ even on one
backend, so name each twice: `nccl gdactl gdactl nccl`.
"""

import copy
import itertools
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

LAYERS, WIDTH, HEADS = 6, 2048, 16
BATCH, TOKENS = 4, 512
WARM_UP, STEPS = 4, 48
PRODUCT_SIDE = 8192


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def fit(model: nn.Module, batch: torch.Tensor, steps: int) -> tuple[torch.Tensor, list[float]]:
    """Each step's loss and milliseconds."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses, times = [], []
    for _ in range(steps):
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = (model(batch).float() - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append((time.perf_counter() - start) * 1e3)
    return torch.tensor(losses), times


def with_ddp(model: nn.Sequential, group: dist.ProcessGroup) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, process_group=group)


def with_fsdp2(model: nn.Sequential, group: dist.ProcessGroup) -> nn.Module:
    mesh = dist.DeviceMesh.from_group(group, "cuda")
    for module in [*model, model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def time_steps(groups: list[dist.ProcessGroup]) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    with torch.device("cuda"):
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True)
        model = nn.Sequential(*[copy.deepcopy(layer) for _ in range(LAYERS)])
        batches = torch.randn(ranks, BATCH, TOKENS, WIDTH)
    expected, _ = fit(copy.deepcopy(model), batches.flatten(0, 1), WARM_UP)
    for name, wrap in ("DDP", with_ddp), ("FSDP2", with_fsdp2):
        models = [wrap(copy.deepcopy(model), group) for group in groups]
        for wrapped in models:
            mean = fit(wrapped, batches[rank], WARM_UP)[0].cuda()
            dist.all_reduce(mean, dist.ReduceOp.AVG)
            if not torch.allclose(mean.cpu(), expected, rtol=0.02):
                sys.exit(f"{name} gave the losses {mean.tolist()}, not {expected.tolist()}")
        turns = [[fit(each, batches[rank], 1)[1][0] for each in models] for _ in range(STEPS)]
        for i, group in enumerate(groups):
            timed = [turn[i] for turn in turns]
            share = statistics.median(turn[i] / statistics.mean(turn) for turn in turns)
            say(
                f"{name} step, {ranks} ranks, {dist.get_backend(group)}:"
                f" {statistics.median(timed):.2f} ms ({min(timed):.2f} to {max(timed):.2f}),"
                f" {share:.3f} of its turn's mean; loss {mean[0]:.3f} to {mean[-1]:.3f}"
            )


def time_product(matrix: torch.Tensor) -> float:
    """The median milliseconds. It waits on events, since the GPU has other work that is stuck."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        torch.mm(matrix, matrix)
        event.record()
    events[-1].synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)))


def time_products() -> None:
    """Only rank 0 has kernels on the GPU: it computes before the others join its all-reduces."""
    host = dist.new_group(backend="gloo")
    groups = {dist.new_group(): torch.zeros(2**22, device="cuda") for _ in range(2)}
    matrix = torch.randn(PRODUCT_SIDE, PRODUCT_SIDE, device="cuda", dtype=torch.bfloat16)
    for group, tensor in groups.items():
        dist.all_reduce(tensor, group=group)
    time_product(matrix)
    for waiting in range(len(groups) + 1):
        torch.cuda.synchronize()
        dist.barrier(host)
        if dist.get_rank() != 0:
            dist.barrier(host)
        calls = [dist.all_reduce(x, group=g, async_op=True) for g, x in [*groups.items()][:waiting]]
        if dist.get_rank() == 0:
            time.sleep(0.02)
            say(f"matrix product beside {waiting} all-reduces: {time_product(matrix):.2f} ms")
            dist.barrier(host)
        for call in calls:
            call.wait()


def main() -> None:
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    if sys.argv[1:]:
        time_steps([dist.new_group(backend=backend) for backend in sys.argv[1:]])
    else:
        time_steps([dist.group.WORLD])
        time_products()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
