"""Times a put with a signal from Triton, beside the same kernel in CUDA C, which CuPy compiles.

usage: gdactl run -n 2 -- python triton_latency.py

Each figure is half of a round trip between two blocks of 128 threads, in microseconds.
"""

import statistics

import cupy
import gdactl
import gdactl.triton as gt
import numpy
import torch
import triton
import triton.language as tl

TRIPS = 2000
SIZES = 8, 4096, 65536
SOURCE = r"""
#include <gdactl/device.h>

struct handles {
    union { gda_dev_comm comm; uint64_t comm_words[64]; };
    union { gda_dev_window window; uint64_t window_words[64]; };
};

extern "C" __global__ void ping_pong(const __grid_constant__ handles in, long long *failure,
                                     uint64_t bytes, int trips)
{
    gda_channel other = gda_channel_to(&in.comm, 1 - in.comm.rank, 0);
    int status = 0;

    for (int turn = in.comm.rank; turn < 2 * trips + in.comm.rank; turn++)
        status |= turn % 2 ? gda_wait(gda_block(), other, gda_next(0, 1), 0)
                           : gda_put_signal(gda_block(), other, gda_at(in.window, bytes),
                                            gda_at(in.window, 0), bytes, gda_by(0, 1), NULL);
    *failure |= status;
}
"""


@triton.jit(do_not_specialize=["rank", "nbytes", "trips"])
def ping_pong(comm, window, failure, rank, nbytes, trips):
    other = gt.channel(comm, 1 - rank)
    to, source = gt.at(window, nbytes), gt.at(window, 0)
    status = tl.load(failure)
    for turn in range(rank, 2 * trips + rank):
        if turn % 2:
            status |= gt.wait_next(other)
        else:
            status |= gt.put_signal(other, to, source, nbytes)
    tl.store(failure, status)


def microseconds(comm, launch):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    launch(1)
    comm.barrier()
    start.record()
    launch(TRIPS)
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / TRIPS / 2


def compare(comm, window, name, mapped_only):
    handles = gt.handle(comm), gt.handle(comm, window)
    words = torch.cat(handles).cpu().numpy()
    by_value = words.view([("words", words.dtype, len(words))])  # CuPy takes one element by value
    failure = torch.zeros(1, dtype=torch.int64, device="cuda")
    options = [f"-I{gdactl.PREFIX}/include"] + ["-DGDA_DEVICE_PATHS=GDA_PATH_MAPPED"] * mapped_only
    kernel = cupy.RawKernel(SOURCE, "ping_pong", tuple(options))
    launch = {"extern_libs": gt.extern_libs(mapped_only=mapped_only)}

    for size in SIZES:

        def in_c(trips, size=size):
            arguments = numpy.uint64(failure.data_ptr()), numpy.uint64(size), numpy.int32(trips)
            kernel((1,), (128,), (by_value, *arguments))

        def in_triton(trips, size=size):
            ping_pong[(1,)](*handles, failure, comm.rank, size, trips, **launch)

        rounds = [[microseconds(comm, each) for each in (in_c, in_triton)] for _ in range(5)]
        c, ours = map(statistics.median, zip(*rounds, strict=True))
        if int(failure):
            raise SystemExit("a device call has failed")
        if comm.rank == 0:
            print(f"{name}, {size} B: CUDA C {c:.2f}, Triton {ours:.2f} ({ours / c:.2f} times)")


def main():
    with gdactl.join(memory="gpu") as comm:
        if comm.size != 2:
            raise SystemExit("this takes 2 ranks")
        torch.cuda.set_device(comm.gpu)
        cupy.cuda.Device(comm.gpu).use()
        window = comm.window(2 * max(SIZES))
        compare(comm, window, "mapped alone", True)
        compare(comm, window, "every path", False)


if __name__ == "__main__":
    main()
