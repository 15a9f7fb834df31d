"""Trains a small model with DistributedDataParallel on gdactl, and checks the run.

    LD_PRELOAD=PREFIX/lib/gdactl-nccl/libnccl.so.2 torchrun --nproc-per-node 2 ddp.py

The training is ordinary PyTorch. Afterwards each rank trains the same model alone on the whole
batch, compares the losses, and asks gdactl how much it carried.
"""

import ctypes
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

STEPS = 50
BATCH = 128  # on each rank
TOLERANCE = 1e-4  # relative; the two runs add in different orders


class Activity(ctypes.Structure):
    """gda_activity, of <gdactl/collectives.h>."""

    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("call", ctypes.c_char_p),
        ("started", ctypes.c_uint64),
        ("finished", ctypes.c_uint64),
        ("bytes", ctypes.c_uint64),
    )


def activity_of(device: torch.device) -> Activity:
    """Reads gdactl's own counts for the communicator that PyTorch holds."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "gda_nccl_comm"):
        sys.exit("this ran on NVIDIA's NCCL: name gdactl's libnccl.so.2 in LD_PRELOAD")
    process.gda_nccl_comm.restype = ctypes.c_void_p
    handle = dist.group.WORLD._get_backend(device)._comm_ptr()
    comm = ctypes.c_void_p(process.gda_nccl_comm(ctypes.c_void_p(handle)))
    activity = Activity(ctypes.sizeof(Activity))
    if process.gda_comm_activity(comm, ctypes.byref(activity)) != 0:
        sys.exit("gdactl does not know PyTorch's communicator")
    return activity


def make_model(seed: int, device: torch.device) -> nn.Module:
    torch.manual_seed(seed)
    layers = nn.Linear(64, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 8)
    return nn.Sequential(*layers).to(device)


def train(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Returns the loss of each step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    losses = []
    for batch, target in zip(inputs, targets, strict=True):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(1234)
    inputs = torch.randn(STEPS, size * BATCH, 64, device=device)
    targets = torch.tanh(inputs @ torch.randn(64, 8, device=device) / 8)
    mine = slice(rank * BATCH, (rank + 1) * BATCH)

    # Each rank starts with other weights, so rank 0's must really be broadcast.
    model = nn.parallel.DistributedDataParallel(make_model(rank, device), device_ids=[device])
    together = train(model, inputs[:, mine], targets[:, mine])
    dist.all_reduce(together, dist.ReduceOp.AVG)
    alone = train(make_model(0, device), inputs, targets)

    gap = ((together - alone).abs() / alone).max().item()
    gradients = STEPS * sum(weights.nbytes for weights in model.parameters())
    activity = activity_of(device)
    dist.destroy_process_group()
    print(
        f"rank {rank}: loss {together[0]:.6f} to {together[-1]:.6f}; alone {alone[-1]:.6f}; "
        f"largest relative gap {gap:.1e}; gdactl ran {activity.started} collectives "
        f"on {activity.bytes} bytes, of which the gradients are {gradients}"
    )
    if not gap < TOLERANCE:
        sys.exit("the losses differ")
    if activity.started < STEPS or activity.bytes < gradients:
        sys.exit("the gradients did not all go through gdactl")


if __name__ == "__main__":
    main()
