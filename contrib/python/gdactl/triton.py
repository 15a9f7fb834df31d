"""The device calls for Triton kernels, on NVIDIA GPUs. See docs/triton.md.

Each call is PTX that was compiled from <gdactl/device.h>, pasted in as inline assembly. The
functions that it calls come as the module-level assembly of a library in `extern_libs`.
"""

import ctypes
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.language import core
from triton.runtime.cache import get_cache_manager

from ._comm import Comm
from ._errors import InvalidError, UnsupportedError, check
from ._library import PREFIX, lib
from ._window import Window

FOREVER = tl.constexpr(-1)
_HANDLE_WORDS = 64  # more than any handle has
_EXPORTED = re.compile(r"^\.visible \.func gdactl_(\w+)\(\)\s*\{(.*?)^\}$", re.M | re.S)


@functools.cache
def _ptx(paths: str) -> str:
    try:
        text = (PREFIX / f"share/gdactl/triton/{paths}.ptx").read_text()
    except FileNotFoundError:
        raise UnsupportedError("this gdactl was built without CUDA, which Triton needs") from None
    return re.sub(r"//.*", "", text).partition(".address_size 64")[2]


@functools.cache
def _library(paths: str) -> str:
    """Triton's cache knows a kernel's libraries but not its builtins, so this has their digest."""
    digest = hashlib.sha256(_ptx(paths).encode() + Path(__file__).read_bytes()).hexdigest()
    text = f'; {digest}\ntarget triple = "nvptx64-nvidia-cuda"\n'
    for line in _EXPORTED.sub("", _ptx(paths)).splitlines():
        text += 'module asm "{}"\n'.format(line.replace('"', r"\22")) if line.strip() else ""
    text += "define i64 @gdactl_link(i64 %0) alwaysinline { ret i64 %0 }\n"
    cache = get_cache_manager(digest)
    return str(cache.get_file(f"{paths}.ll") or cache.put(text, f"{paths}.ll"))


def extern_libs(*, mapped_only: bool = False) -> dict[str, str]:
    """Gives the launch option of that name. `mapped_only` is as GDA_DEVICE_PATHS is in C."""
    return {"gdactl": _library("mapped" if mapped_only else "all")}


def all_mapped(comm: Comm) -> bool:
    """Whether every peer is on the mapped path, so that `mapped_only` will do. Follows `handle`."""
    paths = (lib.gda_comm_path(ctypes.c_void_p(comm._open()), peer) for peer in range(comm.size))
    return all(lib.gda_path_name(path) == b"mapped" for path in paths)


def handle(comm: Comm, window: Window | None = None) -> Any:
    """Gives a tensor that stands for the communicator, or its window, as a kernel's argument.

    It is valid until that is closed. Make it once, and before any kernel waits for a peer.
    """
    import torch

    if comm.gpu is None:
        raise InvalidError("the communicator is on host memory, and Triton needs a GPU")
    get, owner = lib.gda_comm_handle_as, ctypes.c_void_p(comm._open())
    if window is not None:
        if window._memory not in comm._windows:
            raise InvalidError("the window is closed, or is another communicator's")
        get, owner = lib.gda_window_handle_as, comm._windows[window._memory]
    (layout,) = re.findall(r"gdactl_layout = (\d+)", _ptx("mapped"))
    words = (ctypes.c_int64 * _HANDLE_WORDS)()
    check(get(owner, int(layout), words))
    return torch.tensor(list(words), dtype=torch.int64, device=torch.device("cuda", comm.gpu))


@functools.cache
def _assembly(paths: str, name: str) -> tuple[str, int, int]:
    """A function's body, and the numbers of its results and of its arguments."""
    body = dict(_EXPORTED.findall(_ptx(paths)))[name]
    results, arguments = (
        len(set(re.findall(rf"\b{kind}\d+\b", body))) for kind in ("result", "argument")
    )
    # Its registers and its stack would hide those of the kernel, which the operands name.
    body = re.sub(r"%(?=(?:p|rs|r|rd|f|fd)[\d<]|SPL?\b)", "%gdactl_", body.replace("$", "$$"))
    body = re.sub(r"\bresult(\d+)", r"$\1", body)
    body = re.sub(r"\bargument(\d+)", lambda found: f"${results + int(found[1])}", body)
    return "{" + re.sub(r"\bret;", "bra gdactl_end;", body) + "gdactl_end:\n}", results, arguments


def _words(value: Any, semantic: Any) -> list[Any]:
    if isinstance(value, tuple | core.tuple):
        return [word for each in value for word in _words(each, semantic)]
    word = semantic.to_tensor(value)
    if word.type.is_block() or word.dtype.is_floating():
        raise TypeError(f"an argument is a {word.type}, and must be one integer or handle")
    return [semantic.cast(word, tl.int64)]


@core.builtin
def _call(name, *arguments, pure=False, _semantic=None):
    name, pure = core._unwrap_if_constexpr(name), core._unwrap_if_constexpr(pure)
    library = dict(_semantic.builder.options.extern_libs or ()).get("gdactl")
    if not library:
        raise InvalidError("launch this kernel with extern_libs=gdactl.triton.extern_libs()")
    assembly, results, count = _assembly(Path(library).stem, name)
    words = _words(arguments, _semantic)
    if len(words) != count:
        raise TypeError(f"{name} needs a channel from channel(), and places from at()")
    constraints = ",".join(["=&l"] * results + ["l"] * count)
    found = tl.inline_asm_elementwise(
        assembly, constraints, words, [tl.int64] * results, pure, 1, _semantic=_semantic
    )
    return found[0] if results == 1 else core.tuple(found)


@core.builtin
def _linked(comm, _semantic=None):
    """Triton links a library only into a kernel that calls one of its LLVM functions."""
    symbols = {(tl.int64,): ("gdactl_link", tl.int64)}
    address = _words(comm, _semantic)
    return core.extern_elementwise("", "", address, symbols, True, _semantic=_semantic)


@triton.jit
def channel(comm, peer, index=0):
    """Selects a channel to `peer`. If an argument is bad, every call on it returns the error."""
    return _call("channel", _linked(comm), peer, index, pure=True)


@triton.jit
def at(window, offset=0):
    """Names a byte offset in a window."""
    return _call("window", window, pure=True), tl.cast(offset, tl.int64)


@triton.jit
def put(channel, to, source, nbytes):
    """Starts a copy to the peer. `source` may be reused after flush."""
    return _call("put", channel, to, source, nbytes)


@triton.jit
def get(channel, to, source, nbytes):
    """Starts a copy from the peer. The data is there after flush."""
    return _call("get", channel, to, source, nbytes)


@triton.jit
def put_strided(channel, to, source, to_stride, source_stride, nbytes, count):
    """Puts `count` rows of `nbytes` each. The strides are in bytes."""
    return _call("put_strided", channel, to, source, to_stride, source_stride, nbytes, count)


@triton.jit
def signal(channel, number=0, by=1):
    """Adds to the peer's counter. Whoever sees that sees the program's earlier puts and stores."""
    return _call("signal", channel, number, by)


@triton.jit
def put_signal(channel, to, source, nbytes, number=0, by=1):
    return _call("put_signal", channel, to, source, nbytes, number, by)


@triton.jit
def wait_until(channel, number, value, timeout=0):
    """Waits until a counter has reached `value`. `timeout` is in ns, or 0 for the default."""
    return _call("wait_until", channel, number, value, timeout)


@triton.jit
def wait_next(channel, number=0, count=1, timeout=0):
    """Waits for `count` more than was consumed before, and consumes it."""
    return _call("wait_next", channel, number, count, timeout)


@triton.jit
def fence(channel):
    """Makes the peer get the earlier puts before any later one."""
    return _call("fence", channel)


@triton.jit
def flush(channel):
    """Waits until the puts have read their sources, and the gets have arrived."""
    return _call("flush", channel)


@triton.jit
def barrier(comm, index=0):
    """Waits for one program of every rank."""
    return _call("barrier", _linked(comm), index)


@triton.jit
def peer_pointer(channel, place, nbytes, dtype: tl.constexpr):
    """Points into the peer's window. It is 0 if `nbytes` there are out of range or not mapped."""
    return _call("peer_pointer", channel, place, nbytes, pure=True).to(tl.pointer_type(dtype))
