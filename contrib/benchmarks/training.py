#!/usr/bin/env python3
"""Times PyTorch on whichever NCCL library is loaded, with all ranks on one GPU under MPS.

usage: torchrun --nproc-per-node RANKS training.py

It prints the time of a bf16 transformer's training step under DDP and under FSDP2, whose losses it
checks against one process's. Then it times a matrix product beside all-reduces that are waiting.
"""

import copy
import itertools
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

LAYERS, WIDTH, HEADS = 6, 2048, 16
BATCH, TOKENS = 4, 512
WARM_UP, STEPS = 4, 12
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


def with_fsdp2(model: nn.Sequential) -> nn.Module:
    for module in [*model, model]:
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def time_steps() -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    with torch.device("cuda"):
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True)
        model = nn.Sequential(*[copy.deepcopy(layer) for _ in range(LAYERS)])
        batches = torch.randn(ranks, BATCH, TOKENS, WIDTH)
    expected, _ = fit(copy.deepcopy(model), batches.flatten(0, 1), WARM_UP)
    ways: dict[str, Callable[[nn.Sequential], nn.Module]] = {
        "DDP": nn.parallel.DistributedDataParallel,
        "FSDP2": with_fsdp2,
    }
    for name, wrap in ways.items():
        losses, times = fit(wrap(copy.deepcopy(model)), batches[rank], WARM_UP + STEPS)
        mean = losses[:WARM_UP].cuda()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        if not torch.allclose(mean.cpu(), expected, rtol=0.02):
            sys.exit(f"{name} gave the losses {mean.tolist()}, not {expected.tolist()}")
        timed = times[WARM_UP:]
        say(
            f"{name} step, {ranks} ranks: {statistics.median(timed):.2f} ms"
            f" ({min(timed):.2f} to {max(timed):.2f}); loss {mean[0]:.3f} to {mean[-1]:.3f}"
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
    time_steps()
    time_products()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
