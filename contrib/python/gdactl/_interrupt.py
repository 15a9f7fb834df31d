"""Lets Ctrl-C end a C call that waits.

Python runs a signal's handler only once the main thread's call has returned, but it writes the
signal's number to a pipe at once. A thread reads that pipe, and cancels the call.
"""

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

Arguments = tuple[Any, ...]
GRACE_SECONDS = 0.1  # a call that ends by itself within this leaves its communicator usable


class Watcher:
    def __init__(self) -> None:
        self.reader, self.writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.lock = threading.Lock()
        self.call: list[Callable[[], None]] | None = None  # a new list for each call
        self.program_fd = -1  # the wakeup descriptor that ours stands in for, such as asyncio's
        threading.Thread(target=self.watch, name="gdactl-interrupt", daemon=True).start()

    def drain(self) -> bytes:
        numbers = b""
        with contextlib.suppress(OSError):
            numbers = os.read(self.reader, 4096)
            os.write(self.program_fd, numbers)
        return numbers

    def watch(self) -> None:
        poll = select.poll()
        poll.register(self.reader, select.POLLIN)
        while poll.poll():
            with self.lock:
                call = self.call if signal.SIGINT in self.drain() else None
            if call and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                time.sleep(GRACE_SECONDS)
                if self.call is call:
                    call[0]()


watcher: Watcher | None = None
main_thread = threading.main_thread().ident


def forget_watcher() -> None:
    global watcher, main_thread
    watcher, main_thread = None, threading.get_ident()


os.register_at_fork(after_in_child=forget_watcher)


def interruptible(cancel: Callable[[], None], function: Callable[..., int], args: Arguments) -> int:
    """Calls `function`. After Ctrl-C, another thread calls `cancel`, which must make it return."""
    global watcher
    if threading.get_ident() != main_thread:
        return function(*args)
    own = watcher = watcher or Watcher()
    try:
        own.call = [cancel]
        earlier = signal.set_wakeup_fd(own.writer)
        if earlier != own.writer:
            own.program_fd = earlier
        return function(*args)
    except KeyboardInterrupt:
        with own.lock:  # so that this Ctrl-C cannot cancel a later call
            own.drain()
        raise
    finally:
        own.call = None
        signal.set_wakeup_fd(own.program_fd)
