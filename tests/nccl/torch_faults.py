"""PyTorch jobs whose ranks die, leave, pause or wait for each other. They share GPU 0.

usage: torch_faults.py [CASE...], under `gdactl nccl` and MPS; see pytorch.sh

PyTorch is imported once, and each case forks its ranks.
"""

import copy
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.distributed_c10d import _abort_process_group
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

GPU = torch.device("cuda", 0)
FORK = multiprocessing.get_context("fork")
HANG_SECONDS = 40
CASES: dict[str, tuple] = {}


def case(size, **variables):
    def register(body):
        CASES[body.__name__] = body, size, variables
        return body

    return register


def total(group=None):
    """The sum of a 1 from each rank."""
    value = torch.ones(4, device=GPU)
    dist.all_reduce(value, group=group)
    return value[0].item()


def async_error():
    """What PyTorch's watchdog sees, and its cause."""
    nccl, state = ctypes.CDLL(None), ctypes.c_int(-1)
    comm = ctypes.c_void_p(dist.group.WORLD._get_backend(GPU)._comm_ptr())
    nccl.ncclCommGetAsyncError(comm, ctypes.byref(state))
    nccl.ncclGetLastError.restype = ctypes.c_char_p
    return state.value, nccl.ncclGetLastError(comm).decode()


def ends_within(seconds):
    """Whether the work that the current stream holds now ends in time."""
    event, deadline = torch.cuda.Event(), time.monotonic() + seconds
    event.record()
    while not event.query() and time.monotonic() < deadline:
        time.sleep(0.002)
    return event.query()


def expect_hold():
    assert not ends_within(1.5), "the stream went on after the failure"
    state, cause = async_error()
    assert state == 6 and "rank 1" in cause, (state, cause)


# Without its watchdog, PyTorch leaves the failure to the test.
@case(2, TORCH_NCCL_ASYNC_ERROR_HANDLING="0")
def no_step_follows_a_death(rank, meet):
    layer = nn.Linear(512, 512, bias=False, device=GPU)
    nn.init.zeros_(layer.weight)
    model = nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    for step in range(1, 5):
        optimizer.zero_grad()
        loss = model(torch.full((1, 512), 4.0 * rank, device=GPU)).sum()
        if step == 4 and rank == 1:
            torch.cuda.synchronize()
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()
        if step < 4:
            assert layer.weight.unique().tolist() == [-2 * step]
    expect_hold()
    _abort_process_group()
    assert ends_within(5), "the abort did not release the stream"
    os._exit(0)


@case(2, TORCH_NCCL_ASYNC_ERROR_HANDLING="0")
def a_replayed_graph_holds_too(rank, meet):
    value, graph = torch.ones(4, device=GPU), torch.cuda.CUDAGraph()
    total()
    with torch.cuda.graph(graph):
        dist.all_reduce(value)
    graph.replay()
    assert value[0].item() == 2
    if rank == 1:
        os._exit(0)
    graph.replay()
    expect_hold()
    comm = ctypes.c_void_p(dist.group.WORLD._get_backend(GPU)._comm_ptr())
    assert ctypes.CDLL(None).ncclCommRevoke(comm, 0) == 0
    assert ends_within(5), "the revoke did not release the stream"
    os._exit(0)


@case(3)
def early_exits_harm_nobody(rank, meet):
    pair = dist.new_group([1, 2])
    assert total() == 3
    if rank == 0:
        os._exit(0)
    time.sleep(0.5)
    assert total(pair) == 2
    if rank == 2:
        sys.exit()
    time.sleep(1.2)  # a checkpoint, during which the watchdog looks
    assert async_error()[0] == 0


@case(2)
def an_abort_waits_for_no_other_group(rank, meet):
    doomed, busy = dist.new_group(), dist.new_group()
    assert total(doomed) == total(busy) == 2
    value = torch.ones(4, device=GPU)
    meet()
    if rank == 1:
        meet()
    work = dist.all_reduce(value, group=busy, async_op=True)
    _abort_process_group(doomed)
    if rank == 0:
        meet()
    work.wait()
    assert value[0].item() == 2


@case(2, GDA_LIVENESS="500ms")
def a_paused_rank_goes_on(rank, meet):
    processes = [0, 0]
    dist.all_gather_object(processes, os.getpid())
    meet()
    if rank == 0:
        os.kill(processes[1], signal.SIGSTOP)
        time.sleep(1.5)
        os.kill(processes[1], signal.SIGCONT)
    assert total() == 2


@case(3)
def survivors_shrink_without_rank_0(rank, meet):
    assert total() == 3
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    assert total(dist.shrink_group([0])) == 2
    os._exit(0)


@case(2)
def both_send_first(rank, meet):
    sent, got = torch.full((1000,), float(rank), device=GPU), torch.empty(1000, device=GPU)
    for work in dist.isend(sent, 1 - rank), dist.irecv(got, 1 - rank):
        work.wait()
    assert got.unique().tolist() == [1 - rank]


@case(4, GDA_TEAM_SIZE="2")
def a_mean_across_hosts_does_not_overflow(rank, meet):
    for dtype, value in (torch.float16, 49152), (torch.float8_e4m3fn, 384):
        data = torch.full((999,), float(value), device=GPU).to(dtype)
        dist.all_reduce(data, dist.ReduceOp.AVG)
        assert data.float().unique().tolist() == [value], (dtype, data)


def transformer_layer(**options):
    return nn.TransformerEncoderLayer(256, 8, 1024, dropout=0, batch_first=True, **options)


def losses_of(model, batch):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch).float(), torch.ones_like(batch))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@case(4)
def four_ranks_shard_a_model_in_bf16(rank, meet):
    torch.manual_seed(0)
    model = nn.Sequential(*(transformer_layer(device=GPU) for _ in range(3)))
    batch = torch.randn(2, 32, 256, device=GPU)
    alone = losses_of(copy.deepcopy(model), batch)
    for module in *model, model:
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    torch.testing.assert_close(losses_of(model, batch), alone, rtol=0.03, atol=0)


@case(2)
def waiting_collectives_leave_room_to_compute(rank, meet):
    groups = dist.new_group(), dist.new_group()
    buffers = [torch.ones(1 << 22, device=GPU) for _ in groups]
    layer = transformer_layer(device=GPU, dtype=torch.bfloat16)
    batch, square = (
        torch.randn(shape, device=GPU).bfloat16() for shape in ((2, 32, 256), (4096, 4096))
    )

    def compute():
        layer(batch).sum().backward()
        return square @ square

    # Twice, since the second backward pass loads further kernels, which would wait for ours.
    for group in groups:
        total(group)
        compute()
    torch.cuda.synchronize()
    meet()
    if rank == 1:
        meet()
    works = [
        dist.all_reduce(data, group=group, async_op=True)
        for data, group in zip(buffers, groups, strict=True)
    ]
    if rank == 0:
        compute()
        assert ends_within(5), "compute waits for the collectives"
        meet()
    for work, data in zip(works, buffers, strict=True):
        work.wait()
        assert data.unique().tolist() == [2]


def run_rank(name, rank, folder, barrier):
    body, size, variables = CASES[name]
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    os.environ.update(variables)
    torch.cuda.set_device(GPU)
    store = f"file://{folder}/store"
    # Only a shrink needs the communicator to exist from the start.
    eager = GPU if "shrink" in name else None
    dist.init_process_group("nccl", store, rank=rank, world_size=size, device_id=eager)
    body(rank, barrier.wait)
    dist.destroy_process_group()


def passes(name):
    size, start = CASES[name][1], time.monotonic()
    barrier = FORK.Barrier(size)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            FORK.Process(target=run_rank, args=(name, rank, folder, barrier))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    statuses = [process.exitcode for process in ranks]
    passed = 0 in statuses and set(statuses) <= {0, -signal.SIGKILL}
    print(
        "passed" if passed else "FAILED",
        name,
        statuses,
        f"{time.monotonic() - start:.1f} s",
        flush=True,
    )
    return passed


if __name__ == "__main__":
    sys.exit(not all([passes(name) for name in sys.argv[1:] or CASES]))
