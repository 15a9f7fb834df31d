"""Windows, and the arrays that share their memory."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

from ._arrays import place
from ._errors import InvalidError, check
from ._library import lib


class Memory:
    """Memory that peers can map. Each array refers to this, so none outlives its memory."""

    def __init__(self, gpu: int, nbytes: int) -> None:
        base = ctypes.c_void_p()
        check(lib.gda_mem_alloc(gpu, max(nbytes, 1), ctypes.byref(base)))
        weakref.finalize(self, lib.gda_mem_free, base).atexit = False
        self.gpu, self.address, self.nbytes = gpu, base.value or 0, nbytes
        if gpu >= 0:
            self.__cuda_array_interface__ = {
                "version": 2,
                "shape": (nbytes,),
                "typestr": "|u1",
                "data": (self.address, False),
            }

    def host_buffer(self) -> Any:
        if self.gpu >= 0:
            raise InvalidError(f"the window is on {place(self.gpu)}, and not in host memory")
        buffer: Any = (ctypes.c_char * self.nbytes).from_address(self.address)
        buffer.memory = self
        return buffer


class Window:
    """Zeroed memory that peers map, so that calls on its arrays need no staging.

    Comm.window makes one. Its arrays have one dimension, and stay valid after it is closed.
    """

    def __init__(self, memory: Memory, free: Callable[[], None]) -> None:
        self._memory, self._free = memory, free
        self.nbytes = memory.nbytes

    def numpy(self, dtype: Any) -> Any:
        import numpy

        return numpy.frombuffer(self._memory.host_buffer(), dtype)

    def torch(self, dtype: Any) -> Any:
        import torch

        gpu = self._memory.gpu
        if not self.nbytes:
            return torch.empty(0, dtype=dtype, device="cpu" if gpu < 0 else gpu)
        if gpu < 0:
            return torch.frombuffer(self._memory.host_buffer(), dtype=dtype)
        return torch.as_tensor(self._memory, device=torch.device("cuda", gpu)).view(dtype)

    def cupy(self, dtype: Any) -> Any:
        if self._memory.gpu < 0:
            raise InvalidError("the window is in host memory, and not on a GPU")
        import cupy

        with cupy.cuda.Device(self._memory.gpu):
            return cupy.asarray(self._memory).view(dtype)

    def close(self) -> None:
        """Ends the peers' access. Collective. Closing the communicator does it too."""
        self._free()
