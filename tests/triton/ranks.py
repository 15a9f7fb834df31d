"""Makes each Triton call in a ring of ranks on a GPU, and the fused example's, on every path.

usage: gdactl run -n N -- python ranks.py
"""

import os

import gdactl
import gdactl.triton as gt
import torch
import triton
import triton.language as tl
import triton_fused

SLOT = tl.constexpr(4096)  # bytes. The first is the source, and each call writes another
SLOTS = 6
INVALID, UNREACHABLE, TIMEOUT = 2, 3, 7


@triton.jit(do_not_specialize=["rank", "size", "launch"])
def calls(comm, window, memory, statuses, rank, size, launch):
    to, previous = gt.channel(comm, (rank + 1) % size), gt.channel(comm, (rank + size - 1) % size)
    source, lanes = gt.at(window), tl.arange(0, SLOT)
    tl.store(memory + lanes, ((lanes + 7 * rank + launch) % 251).to(tl.uint8))
    status = gt.barrier(comm, 3)
    status |= gt.put(to, gt.at(window, SLOT), gt.at(window, 1), 1001)
    status |= gt.fence(to)
    status |= gt.get(to, gt.at(window, 2 * SLOT), source, SLOT)
    status |= gt.put_strided(to, gt.at(window, 3 * SLOT), source, 128, 64, 48, 32)
    theirs = gt.peer_pointer(to, gt.at(window, 5 * SLOT), SLOT, tl.uint8)
    if theirs.to(tl.int64) != 0:
        tl.store(theirs + lanes, tl.load(memory + lanes))
    # The fused example has signals 0 and 1.
    status |= gt.put_signal(to, gt.at(window, 4 * SLOT), source, 8, 3, 5)
    status |= gt.flush(to)
    status |= gt.wait_next(previous, 3, 5)
    status |= gt.signal(to, 2)
    status |= gt.wait_until(previous, 2, launch, gt.FOREVER)
    # What the wait has acquired is read in this kernel, by other threads than the one that polled.
    tl.store(statuses + 1, tl.sum(tl.load(memory + SLOT + lanes).to(tl.int64)))
    tl.store(statuses, status)


@triton.jit
def refusals(comm, window, statuses):
    own, start = gt.channel(comm, 0), gt.at(window)
    tl.store(statuses, gt.put(own, gt.at(window, -8), start, 8))
    tl.store(statuses + 1, gt.signal(gt.channel(comm, 1 << 32)))
    tl.store(statuses + 2, gt.signal(own, 1 << 32))
    tl.store(statuses + 3, gt.wait_next(own, 9, 1, 1000))


def source_of(rank, launch):
    return ((torch.arange(SLOT.value) + 7 * rank + launch) % 251).to(torch.uint8)


def expected(comm, launch, mapped):
    own, after, before = (source_of((comm.rank + i) % comm.size, launch) for i in (0, 1, -1))
    slots = torch.zeros(SLOTS, SLOT.value, dtype=torch.uint8)
    slots[0], slots[1, :1001], slots[2], slots[4, :8] = own, before[1:1002], after, before[:8]
    slots[3].view(32, 128)[:, :48] = before.view(64, 64)[:32, :48]
    slots[5] = before * mapped
    return slots


def check_calls(comm, mapped):
    window = comm.window(SLOTS * SLOT.value)
    handles, memory = (gt.handle(comm), gt.handle(comm, window)), window.torch(torch.uint8)
    assert gt.all_mapped(comm) == mapped
    statuses = torch.zeros(4, dtype=torch.int64, device="cuda")
    for launch, mapped_only in (1, False), (2, False), (3, True):
        arguments = *handles, memory, statuses, comm.rank, comm.size, launch
        calls[(1,)](*arguments, extern_libs=gt.extern_libs(mapped_only=mapped_only))
        if os.environ["GDA_PATH"] in ("verbs", "direct"):
            torch.cuda.synchronize()  # a copy to the host would hold up the NIC model's
        if mapped_only and not mapped:
            assert int(statuses[0]) == UNREACHABLE, statuses
            break
        right = expected(comm, launch, mapped)
        assert statuses[:2].tolist() == [0, int(right[1].sum())], statuses
        assert torch.equal(memory.cpu(), right.flatten())
        comm.barrier()
    refusals[(1,)](*handles, statuses, extern_libs=gt.extern_libs())
    assert statuses.tolist() == [INVALID] * 3 + [TIMEOUT], statuses


def check_fused(comm):
    job = triton_fused.Job(comm)
    for kind in triton_fused.Gather, triton_fused.Scatter:
        job.check(kind(job, 256 * comm.size, 512, 512 * comm.size))


def main():
    for path in "mapped", "copy", "tcp", "verbs", "direct":
        os.environ["GDA_PATH"] = path
        with gdactl.join(memory="gpu") as comm:
            torch.cuda.set_device(comm.gpu)
            torch.manual_seed(1)
            check_calls(comm, path == "mapped")
            check_fused(comm)
        print(path, "is right", flush=True)


if __name__ == "__main__":
    main()
