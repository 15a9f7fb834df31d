"""A rank dies in a step of training, and the other saves no wrong weights. See forks.py."""

import atexit
import os
import signal
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from forks import DEVICE, ON_GPU, fork, init
from torch import nn
from torch.distributed.distributed_c10d import _abort_process_group
from torch.distributed.fsdp import fully_shard

LAST_STEP = 3
SAVED_WRONG, WENT_ON = 3, 4  # exit statuses


def save(layer, step):
    """After the death, the right weights are those of the step before."""
    weight = layer.weight.to_local() if hasattr(layer.weight, "to_local") else layer.weight
    if weight.unique().tolist() != [-2 * min(step, LAST_STEP - 1)]:
        os._exit(SAVED_WRONG)


def train(rank, at_step, wrap=nn.parallel.DistributedDataParallel):
    init("store")
    layer = nn.Linear(512, 512, bias=False, device=DEVICE)
    nn.init.zeros_(layer.weight)
    model = wrap(layer)
    for step in range(1, LAST_STEP + 1):
        layer.weight.grad = None
        loss = model(torch.full((1, 512), 4.0 * rank, device=DEVICE)).sum()
        if step == LAST_STEP and rank == 1:
            loss.item()
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        with torch.no_grad():
            layer.weight -= layer.weight.grad
        at_step(layer, step)
    os._exit(WENT_ON)


def saves_at_each_step(rank, folder):
    train(rank, save)


def saves_its_shard_under_fsdp2(rank, folder):
    train(rank, save, fully_shard)


def saves_after_destroying_the_group(rank, folder):
    def at_step(layer, step):
        if step == LAST_STEP:
            try:
                dist.destroy_process_group()
            finally:
                save(layer, step)

    train(rank, at_step)


def recovers_by_an_abort(rank, folder):
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"

    def at_step(layer, step):
        if step < LAST_STEP:
            return save(layer, step)
        time.sleep(2)
        assert not torch.cuda.current_stream().query(), "the stream went on"
        _abort_process_group()
        torch.cuda.synchronize()
        os._exit(0)

    train(rank, at_step)


def exits_without_a_watchdog(rank, folder):
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    train(rank, lambda layer, step: step < LAST_STEP or atexit._run_exitfuncs())


def passes(case, status):
    def run(rank, folder):
        os.dup2(log.fileno(), 2)
        case(rank, folder)

    with tempfile.TemporaryFile("a+") as log:
        statuses = fork(2, run)
        log.seek(0)
        said = log.read()
    passed = statuses == [status, -signal.SIGKILL] and "rank 1" in said
    print("passed" if passed else "FAILED", case.__name__, statuses, said[-2000:], flush=True)
    return passed


if __name__ == "__main__":
    cases = [(saves_at_each_step, 1)]
    if ON_GPU:
        cases += (saves_after_destroying_the_group, 1), (exits_without_a_watchdog, 1)
        cases += (recovers_by_an_abort, 0), (saves_its_shard_under_fsdp2, 1)
    sys.exit(not all([passes(*case) for case in cases]))
