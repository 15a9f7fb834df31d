"""Times torch.distributed's all_reduce of CPU tensors on gdactl and on Gloo, in turns, in one run.

usage: python versus_gloo.py

It forks into two ranks, checks each sum, and prints median microseconds.
"""

import multiprocessing
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist

ROUNDS = 5


def time_calls(group: dist.ProcessGroup, nbytes: int) -> list[float]:
    x, times = torch.ones(nbytes // 4), []
    calls = 40 if nbytes <= 1 << 20 else 4
    dist.barrier(group)
    for _ in range(calls):
        start = time.perf_counter()
        dist.all_reduce(x, group=group)
        times.append((time.perf_counter() - start) * 1e6)
    if not (x == 2.0**calls).all():
        sys.exit("a sum is wrong")
    return times[1:]


def run(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gdactl", f"file://{folder}/store", rank=rank, world_size=2)
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    if rank == 0:
        print(f"{'bytes':>10} {'gdactl':>10} {'Gloo':>10} {'ratio':>6}")
    for nbytes in 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20:
        times: list[list[float]] = [[], []]
        for _ in range(ROUNDS):
            for group, own in zip(groups, times, strict=True):
                own += time_calls(group, nbytes)
        ours, gloo = map(statistics.median, times)
        if rank == 0:
            print(f"{nbytes:10} {ours:10.0f} {gloo:10.0f} {gloo / ours:6.1f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run, args=(rank, scratch)) for rank in (0, 1)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
    sys.exit(any(each.exitcode for each in ranks))
