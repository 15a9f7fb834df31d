"""Joining a job, and the calls on a communicator."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from . import _library
from ._arrays import NUMBERS, View, no_array, reader_of, require_on
from ._errors import Error, InvalidError, check
from ._interrupt import interruptible
from ._library import JobOptions, Transfer, lib, pack_collective
from ._window import Memory, Window

Array = Any
Pairs = Iterable[tuple[Array, int]]
Op = Literal["sum", "prod", "max", "min", "avg"]
OP_NUMBERS = {name: number for number, name in enumerate(_library.OPS)}
WARNED: set[str] = set()  # Python would repeat a text for each line that caused it


def in_range(name: str, value: int, end: int = 2**31, start: int = 0) -> int:
    """ctypes would drop the high bits without a word."""
    if not start <= operator.index(value) < end:
        raise InvalidError(f"{name} is {value}, and must be from {start} to {end - 1}")
    return operator.index(value)


def op_number(op: Op, data: View) -> int:
    if op not in OP_NUMBERS:
        raise InvalidError(f"op is {op!r}, and must be one of {', '.join(_library.OPS)}")
    if data.dtype not in NUMBERS:
        raise InvalidError(f"cannot reduce {data.dtype}, only {', '.join(NUMBERS)}")
    return OP_NUMBERS[op]


class Comm:
    """A communicator, from join or split. Only abort may overlap another thread's call on it.

    On a GPU a call is queued on its arrays' current stream. On host memory it has ended on return.
    """

    def __init__(self, handle: int | None, independent: bool) -> None:
        self._handle, self._independent = handle, independent
        self._closing = threading.Lock()  # keeps abort from a freed communicator
        self._windows: dict[Memory, ctypes.c_void_p] = {}
        self._streams: dict[int, dict[int, Any]] = {}  # what each one's queued calls use
        self._keeps_tensors = True  # the backend of torch.distributed does that itself
        self._host: Comm | None = None  # of the same ranks, for host arrays if this is on a GPU
        self._failure_is_known = False  # to the program, so that close need not raise it
        self.rank: int = lib.gda_comm_rank(handle)
        self.size: int = lib.gda_comm_size(handle)
        self._gpu: int = lib.gda_comm_gpu(handle)
        self.gpu: int | None = None if self._gpu < 0 else self._gpu

    def __enter__(self) -> Comm:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self.abort(f"{type(error).__name__}: {error}".removesuffix(": "))
            self._leave()

    def all_reduce(self, array: Array, out: Array = None, *, op: Op = "sum") -> None:
        """Reduces over all ranks, into `out` or in place."""
        send, recv = self._views(array, out)
        self._move(_library.ALL_REDUCE, send, recv, send.count, op_number(op, send), 0)

    def reduce(self, array: Array, out: Array = None, *, root: int, op: Op = "sum") -> None:
        """Reduces over all ranks, into `out` or in place on `root` alone."""
        send, recv = self._views(array, out, written=root == self.rank)
        number = op_number(op, send)
        self._move(_library.REDUCE, send, recv, send.count, number, self._peer("root", root))

    def broadcast(self, array: Array, *, root: int) -> None:
        """Copies the array of `root` into every other rank's."""
        send, recv = self._views(array, None, written=root != self.rank)
        self._move(_library.BROADCAST, send, recv, send.count, 0, self._peer("root", root))

    def reduce_scatter(self, array: Array, out: Array, *, op: Op = "sum") -> None:
        """Reduces over all ranks, and gives rank r slice r of the result."""
        send, recv = self._views(array, out, slices=(self.size, 1))
        self._move(_library.REDUCE_SCATTER, send, recv, recv.count, op_number(op, send), 0)

    def all_gather(self, array: Array, out: Array) -> None:
        """Puts rank r's array into slice r of `out`, on every rank."""
        send, recv = self._views(array, out, slices=(1, self.size))
        self._move(_library.ALL_GATHER, send, recv, send.count, 0, 0)

    def all_to_all(self, array: Array, out: Array = None) -> None:
        """Sends slice r to rank r, and receives slice r from it, into `out` or in place."""
        send, recv = self._views(array, out)
        if send.length % self.size:
            raise InvalidError(f"{send.length} elements do not divide among {self.size} ranks")
        self._move(_library.ALL_TO_ALL, send, recv, send.count // self.size, 0, 0)

    def send(self, array: Array, peer: int) -> None:
        """Ends only when `peer` has received it. Two ranks that both send need send_recv."""
        self.send_recv(sends=[(array, peer)])

    def recv(self, array: Array, peer: int) -> None:
        self.send_recv(recvs=[(array, peer)])

    def send_recv(self, sends: Pairs = (), recvs: Pairs = ()) -> None:
        """Runs sends and receives together, each an array and a peer. No order can deadlock."""
        self._send_recv(sends, recvs, buffered=False)

    def _send_recv(self, sends: Pairs, recvs: Pairs, buffered: bool) -> None:
        """With `buffered`, as with NCCL, a short send does not wait for its receive."""
        keep = self._keeps_tensors
        parts = [
            (reader_of(array.__class__)(array, receive, keep), self._peer("peer", peer), receive)
            for receive, pairs in ((False, sends), (True, recvs))
            for array, peer in pairs
        ]
        transfers = (Transfer * len(parts))(
            *(Transfer(x.address, x.count, x.type, *rest) for x, *rest in parts)
        )
        views = [part[0] for part in parts]
        comm = self._for(*views)
        where = comm._open(), comm._stream(*views)
        if buffered:
            comm._wait(lib.gda_private_send_recv_overlapping, transfers, len(parts), *where)
        else:
            comm._wait(lib.gda_send_recv, transfers, len(parts), None, *where)

    def barrier(self) -> None:
        """Waits for all ranks: in stream order on a GPU, and at once if it takes host arrays."""
        self._wait(lib.gda_comm_barrier, self._open(), self._stream())
        if self._host:
            self._host.barrier()

    def synchronize(self) -> None:
        """Waits for the queued calls, and raises the communicator's error if it has failed."""
        for stream in list(self._streams):
            try:
                self._wait(lib.gda_comm_sync, self._open(), stream)
            finally:  # a failed call's kernel has ended too
                del self._streams[stream]
        self._check(lib.gda_comm_status(self._open()))

    def window(self, nbytes: int) -> Window:
        """Allocates a window. Collective; `nbytes` may differ by rank."""
        self._isolate_copies()
        memory, handle = Memory(self._gpu, in_range("nbytes", nbytes, 2**63)), ctypes.c_void_p()
        self._windows[memory] = handle  # first, since Ctrl-C may follow a call that succeeded
        try:
            arguments = memory.address, memory.nbytes, ctypes.byref(handle)
            self._wait(lib.gda_window_register, self._open(), *arguments)
        finally:
            if not handle:
                del self._windows[memory]

        def free() -> None:
            if memory in self._windows:
                self.synchronize()
                self._wait(lib.gda_window_free, self._windows.pop(memory))

        return Window(memory, free)

    def _isolate_copies(self) -> None:
        """Comes before any memory for one-sided calls is made."""
        if lib.gda_private_isolate_copies(self._open()):
            why = lib.gda_last_error().decode(errors="replace")
            text = f"gdactl: reading a tensor may hold up a kernel that waits for a peer: {why}"
            warnings.warn(text, RuntimeWarning, 3)

    def split(self, color: int | None, key: int = 0) -> Comm | None:
        """Gives the ranks of each color a communicator, in the order of `key`. Collective."""
        part = ctypes.c_void_p()
        color = -1 if color is None else in_range("color", color)
        key = in_range("key", key, start=-(2**31))
        self._wait(lib.gda_comm_split, self._open(), color, key, ctypes.byref(part))
        made = Comm(part.value, self._independent) if part else None
        if self._host:
            with aborted_on_error(made):
                host = self._host.split(color if made else None, key)
            if made:
                made._host = host
        return made

    def abort(self, why: str = "") -> None:
        """Fails the communicator, and ends the waits on it. The peers' errors quote `why`."""
        self._failure_is_known = True
        with self._closing:
            lib.gda_comm_abort(self._handle, why.encode(errors="replace") or None)
        if self._host:
            self._host.abort(why)

    def close(self) -> None:
        """Frees the communicator and its windows. Collective, unless failed or independent."""
        if self._handle is None:
            return
        try:
            if self._host:
                if self._failure_is_known:  # then the peers may never close theirs
                    self._host.abort()
                self._host.close()
            if self._failure_is_known:
                for stream in self._streams:
                    lib.gda_comm_sync(self._handle, stream)
            elif self._streams:
                self.synchronize()
            # Leaving cannot be cancelled, so the ranks first meet in a call that can.
            healthy = lib.gda_comm_status(self._handle) == 0
            if healthy and not self._independent:
                everyone = ctypes.create_string_buffer(self.size)
                self._wait(lib.gda_comm_share, self._handle, b"", 1, everyone)
        except BaseException:
            self.abort("it was interrupted while leaving")
            self._leave()
            raise
        fallbacks = fallbacks_of(self._handle)  # most peers have connected since join
        status = self._leave()
        if healthy:
            check(status)
            self._warn(fallbacks)

    def _warn(self, texts: list[str]) -> None:
        for text in texts:
            if text not in WARNED:
                WARNED.add(text)
                warnings.warn(text, RuntimeWarning, 3)

    def _leave(self) -> int:
        if self._host and self._host._handle:
            self._host._leave()
        with self._closing:
            handle, self._handle = self._handle, None
        status: int = lib.gda_job_leave(handle)
        self._windows.clear()
        self._streams.clear()
        return status

    def _open(self) -> int:
        if self._handle is None:
            raise InvalidError("the communicator is closed")
        return self._handle

    def _peer(self, name: str, rank: int) -> int:
        return in_range(name, rank, self.size)

    def _views(
        self, array: Array, out: Array, written: bool = True, slices: tuple[int, int] = (1, 1)
    ) -> tuple[View, View]:
        keep = self._keeps_tensors
        send = reader_of(array.__class__)(array, written and out is None, keep)
        if out is None and slices[0] == slices[1]:
            return send, send
        recv = send if out is None else reader_of(out.__class__)(out, written, keep)
        if send.dtype != recv.dtype:
            raise InvalidError(f"the array is of {send.dtype}, but out is of {recv.dtype}")
        if send.length * slices[1] != recv.length * slices[0]:
            raise InvalidError(
                f"the array has {send.length} elements and out has {recv.length}, "
                f"but they must be as {slices[0]} to {slices[1]}"
            )
        return send, recv

    def _stream(self, *views: View) -> int:
        if self._gpu < 0:
            return 0
        views = views or (no_array(self._gpu),)
        stream = views[0].stream
        held = self._streams.setdefault(stream, {})
        for each in views:
            if each.stream != stream:
                raise InvalidError("the arrays' libraries have different current streams")
            if each.owner:
                held.setdefault(each.address, each.owner)
        return stream

    def _move(self, func: int, send: View, recv: View, count: int, op: int, root: int) -> None:
        if send.gpu != self._gpu or recv.gpu != self._gpu:
            return self._for(send, recv)._move(func, send, recv, count, op, root)
        stream = send.stream
        if self._gpu >= 0:
            if stream not in self._streams or stream != recv.stream or recv.owner is not send.owner:
                self._stream(send, recv)
            elif send.owner:
                self._streams[stream].setdefault(send.address, send.owner)
        call = pack_collective(func, send.address, recv.address, count, send.type, op, root, 0)
        arguments = call, self._handle or self._open(), stream
        if status := interruptible(self._interrupt, lib.gda_private_run, arguments):
            self._check(status)

    def _for(self, *views: View) -> Comm:
        """The communicator on whose device the arrays are."""
        comm = self._host if self._host and views and views[0].gpu < 0 else self
        for each in views:
            require_on(comm._gpu, each)
        return comm

    def _wait(self, call: Callable[..., int], *arguments: Any) -> None:
        self._check(interruptible(self._interrupt, call, arguments))

    def _check(self, status: int) -> None:
        try:
            check(status)
        except Error:
            self._failure_is_known = self._handle is None or lib.gda_comm_status(self._handle) != 0
            raise

    def _interrupt(self) -> None:
        self.abort("KeyboardInterrupt")


@contextlib.contextmanager
def aborted_on_error(comm: Comm | None) -> Iterator[None]:
    """For a communicator that the program has yet to be given."""
    try:
        yield
    except BaseException as error:
        if comm:
            comm.__exit__(None, error, None)
        raise


def create_job_id(host: str | None = None) -> bytes:
    """Starts a job whose ranks will reach this process at `host`. The id holds its secret key."""
    found = ctypes.create_string_buffer(_library.JOB_ID_BYTES)
    check(lib.gda_job_id_create(host.encode() if host else None, found))
    return found.raw


def fallbacks_of(handle: int | None) -> list[str]:
    """Those of RDMA are left out if the user has chosen the paths."""
    paths = [_library.MAPPED_PATH] if lib.gda_private_lacks_peer_access(handle) else []
    if os.environ.get("GDA_PATH", "") in ("", "auto"):
        paths += [p for p in _library.RDMA_PATHS if lib.gda_comm_passed_over(handle, p)][:1]
        paths += [_library.TCP_PATH]
    return [
        f"gdactl: the {lib.gda_path_name(path).decode()} path falls back: {why}"
        for path in paths
        if (why := lib.gda_comm_passed_over(handle, path).decode(errors="replace"))
    ]


def join(
    *,
    memory: Literal["host", "gpu"] | None = None,
    gpu: int | None = None,
    timeout: float | None = None,
    independent: bool = False,
    rank: int = 0,
    size: int = 0,
    job_id: bytes | None = None,
) -> Comm:
    """Joins this process's job, as gda_job_join does. Collective. `timeout` is in seconds.

    Without `memory` it takes host arrays, and those of its GPU if the machine has any.
    `rank`, `size` and `job_id` together replace the launcher. GDA_* variables give the rest.
    """
    if memory not in _library.MEMORIES:
        raise InvalidError(f"memory is {memory!r}, and must be 'host' or 'gpu'")
    if timeout is not None and not 1e-9 <= timeout < 1e10:
        raise InvalidError(f"timeout is {timeout}, and must be a positive number of seconds")
    if job_id is not None and len(job_id) != _library.JOB_ID_BYTES:
        raise InvalidError("job_id is not from create_job_id")
    if (rank or job_id) and not size:
        raise InvalidError("rank and job_id need size")
    cancel, handle = ctypes.c_int(), ctypes.c_void_p()
    options = JobOptions(
        struct_size=ctypes.sizeof(JobOptions),
        rank=in_range("rank", rank),
        size=in_range("size", size),
        local_rank=rank if gpu is None else gpu,
        id=job_id,
        gpu=None if gpu is None else ctypes.pointer(ctypes.c_int(in_range("gpu", gpu))),
        memory=_library.MEMORIES.index(memory),
        timeout=round((timeout or 0) * 1e9),
        independent=independent,
        cancel=ctypes.pointer(cancel),
        reduce_order=0 if os.environ.get("GDA_REDUCE_ORDER") else _library.REDUCE_ORDER_TREE,
    )

    def stop() -> None:
        cancel.value = 1

    def create(call: Callable[..., int], *first: Any) -> Comm:
        check(interruptible(stop, call, (*first, ctypes.byref(options), ctypes.byref(handle))))
        return Comm(handle.value, independent)

    comm = create(lib.gda_job_join)
    with aborted_on_error(comm):
        comm._warn(fallbacks_of(comm._handle))
        if comm.gpu is not None and not memory and os.environ.get("GDA_MEMORY") != "gpu":
            options.memory = _library.MEMORIES.index("host")
            comm._host = create(lib.gda_job_exclude, comm._handle, None, 0)
    return comm
