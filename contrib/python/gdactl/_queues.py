"""Runs a process group's calls in order: on a thread for the CPU, and on a stream for a GPU."""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from ctypes import c_int
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from ._arrays import torch_stream
from ._comm import Comm
from ._errors import Error, TimedOutError, check
from ._library import declare, lib, ptr

Tensors = list[torch.Tensor]
Call = Callable[[Comm], None]
Result = TypeVar("Result")

END_KERNEL, HOLD_STREAM = 0, 1  # gda_failure_mode
WATCH_SECONDS = 0.25  # between two looks at a GPU's communicator
EXIT_SECONDS = 1.0  # that a program has to print its own error, or to abort the group
ABORT_SECONDS = 0.5  # for which an abort waits until its communicator is freed
LAST_CALLS = timedelta(seconds=10)  # for which an exit waits for the calls on a GPU

declare(None, "private_on_failure", ptr, c_int)
declare(c_int, "private_drain", ptr)


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"gdactl-{name}", daemon=True)
    thread.start()
    return thread


def say(consequence: str, error: Error) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"gdactl: a call failed, and {consequence}: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()


def current_stream(gpu: int) -> torch.cuda.Stream:
    return torch_stream(gpu, torch._C._cuda_getCurrentRawStream(gpu))


def timed_out(timeout: timedelta) -> TimedOutError:
    return TimedOutError(f"the call has not ended after {timeout.total_seconds():g} s")


class Work(dist.Work):
    """A call that has ended, or that is queued on the caller's own stream."""

    def __init__(self, outputs: Tensors) -> None:
        super().__init__()
        self.outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return True

    def result(self) -> Tensors:
        return self.outputs

    def get_future(self) -> torch.futures.Future[Tensors]:
        """Its events are recorded on the current stream."""
        devices = list({tensor.device for tensor in self.outputs if tensor.is_cuda})
        future: torch.futures.Future[Tensors] = torch.futures.Future(devices=devices)
        future.set_result(self.outputs)
        return future


class HostWork(Work):
    def __init__(self, call: Call, outputs: Tensors) -> None:
        super().__init__(outputs)
        self.call: Call | None = call
        self.error: BaseException | None = None
        self.ended = threading.Event()
        self.ender = 0  # the thread that ran the call, and then runs its futures' callbacks
        self.notice: torch.futures.Future[None] = torch.futures.Future()

    def run(self, comm: Comm) -> None:
        try:
            assert self.call
            self.call(comm)
        except BaseException as error:
            self.error = error
            if not isinstance(error, Exception):
                raise
        finally:
            self.call, self.ender = None, threading.get_ident()
            # DDP reads a future's value as soon as it has awaited the work.
            try:
                self.notice.set_result(None)
            finally:
                self.ended.set()

    def outcome(self) -> Tensors:
        if self.error:
            raise self.error
        return self.outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        if self.ender != threading.get_ident() and not self.ended.wait(seconds):
            raise timed_out(timeout or timedelta())
        self.outcome()
        return True

    def is_completed(self) -> bool:
        return self.ended.is_set() and self.wait()

    def get_future(self) -> torch.futures.Future[Tensors]:
        # Not set_exception, whose error DDP's C++ code would take for a result.
        return self.notice.then(lambda _: self.outcome())


class HostQueue:
    """Whichever thread holds `running` runs the next call: the worker, or a caller that waits."""

    def __init__(self, comm: Comm) -> None:
        self.comm = comm
        self.works: collections.deque[HostWork] = collections.deque()
        self.running = threading.RLock()
        self.wanted = threading.Semaphore(0)
        self.worker: threading.Thread | None = None
        self.runner = 0  # the thread that is in a queued call, or in a callback of its future

    def submit(self, call: Call, outputs: Tensors, inputs: Tensors, async_op: bool) -> Work:
        work = HostWork(call, outputs) if async_op else None
        # A callback may wait for its own call, so that cannot be left to the worker.
        if work is None or self.runner == threading.get_ident():
            with self.running:
                while self.run_next():
                    pass
                if work is None:
                    call(self.comm)
                    return Work(outputs)
                work.run(self.comm)
                return work
        if self.worker is None:
            self.worker = start_thread("queue", self.serve)
            atexit.register(self.stop_at_exit)
        self.works.append(work)
        self.wanted.release()
        return work

    def run_next(self) -> bool:
        if not self.works:
            return False
        outer, self.runner = self.runner, threading.get_ident()
        try:
            self.works.popleft().run(self.comm)
        finally:
            self.runner = outer
        return True

    def serve(self) -> None:
        while self.wanted.acquire() and self.comm._handle is not None:
            with self.running:
                self.run_next()

    def stop_at_exit(self) -> None:
        """Python would end the worker inside PyTorch's C++ code, which kills the process."""
        if self.worker and self.worker.is_alive():  # not in a forked child
            self.abort("its process is exiting")

    def close(self) -> None:
        with self.running:
            while self.run_next():
                pass
            if self.comm._handle is not None:
                self.comm._leave()
        self.wanted.release()
        atexit.unregister(self.stop_at_exit)

    def abort(self, why: str = "") -> None:
        self.comm.abort(why)
        self.close()


class GpuWork(Work):
    """Keeps its tensors until their stream waits for it. That frees memory sooner than
    record_stream, which is left for a call that nobody awaits there."""

    def __init__(
        self, queue: GpuQueue, outputs: Tensors, inputs: Tensors, caller: torch.cuda.Stream
    ) -> None:
        super().__init__(outputs)
        self.queue, self.caller, self.kept = queue, caller, [*outputs, *inputs]
        self.event = queue.stream.record_event()

    def __del__(self) -> None:
        for tensor in self.kept:
            tensor.record_stream(self.queue.stream)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As with NCCL, the current stream waits, and the host only if there is a timeout."""
        stream = current_stream(self.queue.gpu)
        self.event.wait(stream)
        if stream is self.caller:
            self.kept = []
        if timeout:
            self.queue.poll(self.event.query, timeout)
        return True

    def is_completed(self) -> bool:
        self.queue.check()
        return bool(self.event.query())

    def get_future(self) -> torch.futures.Future[Tensors]:
        return self.queue.on_own_stream(super().get_future)


class GpuQueue:
    """A failed call's kernel stays, so that nothing is computed from its output or saved. Only an
    abort lets the stream go on. A program may be waiting for it, so a thread ends the process."""

    def __init__(self, comm: Comm) -> None:
        self.comm, self.gpu = comm, comm._gpu
        self.stream, self.fork = torch.cuda.Stream(self.gpu), torch.cuda.Event()
        self.launching = threading.Lock()  # autograd makes calls from threads of its own
        self.closed = threading.Event()
        self.drainers: list[threading.Thread] = []
        self.process = os.getpid()
        lib.gda_private_on_failure(comm._open(), HOLD_STREAM)
        start_thread("watchdog", self.watch)
        atexit.register(self.stop_at_exit)

    def submit(self, call: Call, outputs: Tensors, inputs: Tensors, async_op: bool) -> Work:
        with self.launching:
            if not async_op:
                call(self.comm)
                return Work(outputs)
            caller = current_stream(self.gpu)
            self.fork.record(caller)
            self.fork.wait(self.stream)
            self.on_own_stream(lambda: call(self.comm))
            return GpuWork(self, outputs, inputs, caller)

    def on_own_stream(self, function: Callable[[], Result]) -> Result:
        """As under torch.cuda.stream, which takes as long as a launch."""
        device, outer = torch._C._cuda_getDevice(), current_stream(self.gpu)
        torch.cuda.set_stream(self.stream)
        try:
            return function()
        finally:
            torch.cuda.set_stream(outer)
            if device != self.gpu:
                torch.cuda.set_device(device)

    def check(self) -> None:
        with self.comm._closing:
            if self.comm._handle is not None:
                check(lib.gda_comm_status(self.comm._handle))

    def watch(self) -> None:
        try:
            while not self.closed.wait(WATCH_SECONDS):
                self.check()
        except Error as error:
            if self.closed.is_set():
                return
            exits = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0"
            say("the process will end" if exits else "a stream waits for its group's abort", error)
            if exits and not self.closed.wait(EXIT_SECONDS):
                os._exit(1)

    def poll(self, has_ended: Callable[[], bool], timeout: timedelta | None) -> None:
        start = time.monotonic()
        while not has_ended():
            self.check()
            if timeout and time.monotonic() - start > timeout.total_seconds():
                raise timed_out(timeout)
            time.sleep(0.0005)

    def drain(self, timeout: timedelta | None = None) -> None:
        """Waits for the queued calls. After a failure that wait never ends, so a thread does it."""
        handle = self.comm._open()
        drainer = start_thread("drain", lambda: lib.gda_private_drain(handle))
        self.drainers.append(drainer)
        self.poll(lambda: not drainer.is_alive(), timeout)

    def stop_at_exit(self) -> None:
        """Python is about to stop the watchdog, and a held stream could then keep the process."""
        try:
            if os.getpid() == self.process and not self.closed.is_set():
                self.drain(LAST_CALLS)
        except Error as error:
            say("the process ends", error)
            os._exit(1)

    def free(self) -> None:
        atexit.unregister(self.stop_at_exit)
        for drainer in self.drainers:
            drainer.join()
        with self.launching:
            lib.gda_private_drain(self.comm._open())
            self.comm._leave()

    def close(self) -> None:
        """Raises a failed call's error and frees nothing, for the program may go on to save."""
        if not self.closed.is_set():
            self.drain()
            self.closed.set()
            lib.gda_private_on_failure(self.comm._open(), END_KERNEL)
            self.free()

    def abort(self) -> None:
        if not self.closed.is_set():
            self.closed.set()
            lib.gda_private_on_failure(self.comm._open(), END_KERNEL)
            self.comm.abort()
            # Freeing may wait for the kernels of a group that the caller has yet to abort.
            start_thread("abort", self.free).join(ABORT_SECONDS)
