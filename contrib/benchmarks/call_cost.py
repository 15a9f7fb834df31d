"""Times what Python adds to a collective, for each kind of array that is installed.

usage: python call_cost.py

It prints the microseconds of an all-reduce of 4 elements on one rank. Python's part, which includes
passing the arguments, is the same call with an empty C function in the library's place.
"""

import ctypes
import importlib.util
import statistics
import timeit
from unittest import mock

import gdactl
import numpy

CALLS, ROUNDS = 500, 41


class Foreign:
    """Has DLPack and nothing else."""

    def __init__(self, array: numpy.ndarray) -> None:
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def microseconds(comm: gdactl.Comm, array: object) -> float:
    times = timeit.repeat(lambda: comm.all_reduce(array), number=CALLS, repeat=ROUNDS)
    comm.synchronize()
    return statistics.median(times) / CALLS * 1e6


def report(name: str, comm: gdactl.Comm, array: object) -> None:
    empty = ctypes.CDLL(None).pthread_getconcurrency  # which gives 0, as success does
    empty.argtypes = gdactl.lib.gda_private_run.argtypes
    with mock.patch.object(gdactl.lib, "gda_private_run", empty):
        own = microseconds(comm, array)
    print(f"{name:16} Python {own:5.2f}, in all {microseconds(comm, array):5.2f}", flush=True)


def main() -> None:
    with gdactl.join(memory="host") as comm:
        report("NumPy", comm, numpy.zeros(4))
        report("DLPack alone", comm, Foreign(numpy.zeros(4)))
        if not importlib.util.find_spec("torch"):
            return
        import torch

        report("PyTorch, CPU", comm, torch.zeros(4))
    if not torch.cuda.is_available():
        return
    with gdactl.join(memory="gpu") as comm:
        report("PyTorch, GPU", comm, torch.zeros(4, device="cuda"))
        if importlib.util.find_spec("cupy"):
            import cupy

            report("CuPy", comm, cupy.zeros(4))


if __name__ == "__main__":
    main()
