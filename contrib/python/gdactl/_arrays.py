"""Finds the address, type and stream of an array, without copying it or importing its library."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

from ._errors import InvalidError
from ._library import TYPES, fields

NUMBERS = {name: number for number, name in enumerate(TYPES)}
DL_HOST, DL_CUDA, DL_ROCM = (1, 3, 11), 2, 10
DL_READ_ONLY, DL_COPIED = 1, 2
DL_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
DL_NAMES = {6: "bool", 10: TYPES[10], 11: TYPES[12], 12: TYPES[11], 13: TYPES[13]}


class DLTensor(ctypes.Structure):
    _fields_ = fields(
        (c_void_p, "data"),
        (c_int32, "device_type device_id ndim"),
        (c_uint8, "code bits"),
        (c_uint16, "lanes"),
        (POINTER(c_int64), "shape strides"),
        (c_uint64, "byte_offset"),
    )


class DLVersioned(ctypes.Structure):
    _fields_ = fields(
        (c_int32, "major minor"),
        (c_void_p, "context deleter"),
        (c_uint64, "flags"),
        (DLTensor, "tensor"),
    )


capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
first_byte = ctypes.c_char.from_buffer


Kind = tuple[str, int, int]  # a type's name, its gda_type, and the count that an element has


def kind_of(dtype: str, itemsize: int) -> Kind:
    """A type that the C calls lack is counted in bytes."""
    return (dtype, NUMBERS[dtype], 1) if dtype in NUMBERS else (dtype, NUMBERS["uint8"], itemsize)


class View:
    """An array as the C calls take it. `owner` is what must outlive the stream's work."""

    __slots__ = "address", "count", "dtype", "gpu", "length", "owner", "stream", "type"

    def __init__(
        self, address: int, length: int, kind: Kind, gpu: int, stream: int, owner: Any
    ) -> None:
        self.dtype, self.type, scale = kind
        self.address, self.length, self.count = address, length, length * scale
        self.gpu, self.stream, self.owner = gpu, stream, owner


def place(gpu: int) -> str:
    return "host memory" if gpu < 0 else f"GPU {gpu}"


def require_on(gpu: int, found: View) -> View:
    if found.gpu != gpu:
        where = f"the array is on {place(found.gpu)}, but the communicator is on {place(gpu)}"
        raise InvalidError(where)
    return found


def elsewhere(device: object) -> InvalidError:
    return InvalidError(f"the array is on {device}, which is neither host memory nor a GPU")


def require_usable(contiguous: bool, read_only: bool, written: bool) -> None:
    if not contiguous:
        raise InvalidError("the array is not contiguous in row-major order")
    if read_only and written:
        raise InvalidError("the array is read-only, and the call would write to it")


@functools.cache
def numpy_kind(dtype: Any) -> Kind:
    if dtype.hasobject:
        raise InvalidError("the array holds Python objects")
    return kind_of(str(dtype), dtype.itemsize)  # whose name differs for the other byte order


def from_numpy(array: Any, written: bool, keep: bool) -> View:
    kind = numpy_kind(array.dtype)
    try:  # faster than array.ctypes, but only for a writable, contiguous array with elements
        address = ctypes.addressof(first_byte(array))
    except (TypeError, ValueError):
        require_usable(array.flags.c_contiguous, not array.flags.writeable, written)
        address = array.ctypes.data
    return View(address, array.size, kind, -1, 0, None)


@functools.cache
def torch_kind(dtype: Any) -> Kind:
    return kind_of(str(dtype).removeprefix("torch."), dtype.itemsize)


@functools.cache
def torch_stream(gpu: int, current: int) -> Any:
    """Remembers PyTorch's current stream by its handle, since asking takes microseconds."""
    return sys.modules["torch"].cuda.current_stream(gpu)


def from_torch(tensor: Any, written: bool, keep: bool) -> View:
    torch = sys.modules["torch"]
    if not (tensor.layout is torch.strided and tensor.is_contiguous()):
        require_usable(False, False, False)
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidError("the tensor is a lazy conjugate or negation: resolve it first")
    gpu, stream = -1, 0
    if tensor.is_cuda:
        gpu = tensor.get_device()
        stream = torch._C._cuda_getCurrentRawStream(gpu)
        if keep:  # PyTorch then keeps the memory for the stream
            tensor.record_stream(torch_stream(gpu, stream))
    elif not tensor.is_cpu:
        raise elsewhere(tensor.device)
    return View(tensor.data_ptr(), tensor.numel(), torch_kind(tensor.dtype), gpu, stream, None)


def from_cupy(array: Any, written: bool, keep: bool) -> View:
    memory = array.data
    gpu = memory.device_id
    if not array.flags.c_contiguous:
        require_usable(False, False, False)
    stream = sys.modules["cupy"].cuda.get_current_stream(gpu)
    return View(memory.ptr, array.size, numpy_kind(array.dtype), gpu, stream.ptr, (array, stream))


def export(array: Any, stream: int | None) -> tuple[Any, DLTensor, int]:
    """The capsule is left unconsumed, so it frees the tensor itself."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    name = capsule_name(capsule)
    address = capsule_pointer(capsule, name)
    if name == b"dltensor":
        return capsule, DLTensor.from_address(address), 0
    managed = DLVersioned.from_address(address)
    if name != b"dltensor_versioned" or managed.major != 1:
        raise InvalidError("the array's DLPack capsule is used up, or of an unknown version")
    return capsule, managed.tensor, managed.flags


def is_row_major(shape: list[int], strides: Any) -> bool:
    if not strides or 0 in shape:
        return True
    step = 1
    for i in range(len(shape) - 1, -1, -1):
        if shape[i] != 1 and strides[i] != step:
            return False
        step *= shape[i]
    return True


def from_dlpack(array: Any, written: bool, keep: bool = True) -> View:
    if not hasattr(array, "__dlpack__"):
        name = type(array).__name__
        raise TypeError(f"a {name} is not an array of NumPy, PyTorch, CuPy or DLPack")
    kind, index = array.__dlpack_device__()
    if kind not in (*DL_HOST, DL_CUDA, DL_ROCM):
        raise elsewhere(f"a device of DLPack type {int(kind)}")
    gpu = -1 if kind in DL_HOST else index
    # DLPack numbers CUDA's default stream 1, and ROCm's 0.
    capsule, tensor, flags = export(array, None if gpu < 0 else int(kind == DL_CUDA))
    shape = tensor.shape[: tensor.ndim] if tensor.ndim else []
    require_usable(
        is_row_major(shape, tensor.strides), bool(flags & (DL_READ_ONLY | DL_COPIED)), written
    )
    if tensor.lanes != 1 or tensor.bits % 8:
        raise InvalidError("the array's elements are vectors, or not whole bytes")
    name = DL_NAMES.get(tensor.code) or f"{DL_KINDS.get(tensor.code, 'opaque')}{tensor.bits}"
    address = (tensor.data or 0) + tensor.byte_offset
    return View(
        address, math.prod(shape), kind_of(name, tensor.bits // 8), gpu, 0, (array, capsule)
    )


@functools.cache
def reader_of(kind: type) -> Callable[[Any, bool, bool], View]:
    """Without `keep`, a reader's caller sees to it that a tensor outlives its stream's work."""
    for module, name, reader in [
        ("numpy", "ndarray", from_numpy),
        ("torch", "Tensor", from_torch),
        ("cupy", "ndarray", from_cupy),
    ]:
        if module in sys.modules and issubclass(kind, getattr(sys.modules[module], name)):
            return reader
    return from_dlpack


def view(array: Any, gpu: int, written: bool) -> View:
    return require_on(gpu, reader_of(array.__class__)(array, written, True))


def no_array(gpu: int) -> View:
    """For a call without one: PyTorch's stream if it uses the GPU, or else CuPy's."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    found = View(0, 0, kind_of("uint8", 1), gpu, 0, None)
    if torch and torch.cuda.is_initialized():
        found.stream = torch._C._cuda_getCurrentRawStream(gpu)
    elif cupy:
        found.owner = cupy.cuda.get_current_stream(gpu)
        found.stream = found.owner.ptr
    return found
