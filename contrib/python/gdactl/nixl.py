"""A transfer agent, under the names and calls of NIXL's Python agent. See docs/transfer.md."""

import ctypes
import enum
import hashlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from ctypes import POINTER, byref, c_char, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy

from ._errors import Error, InvalidError, UnsupportedError, check
from ._library import declare, fields, lib

BLOB_BYTES = 512
OK, PENDING = 0, 1
GONE = 3, 7, 8  # unreachable, timed out and aborted
FOREVER = 2**64 - 1
SLICE = 100_000_000  # ns that a wait stays in C, where Ctrl-C cannot end it
LAST_NOTIFICATIONS_SECONDS = 1  # for those under way when a connection is to end
ACCESS = {"": 0, "r": 1, "w": 2, "rw": 3}
OPERATIONS = {"READ": 0, "WRITE": 1}
PATHS = {"auto": 0, "mapped": 1, "direct": 4, "verbs": 4, "tcp": 8, "copy": 1}
ON_GPU = {"DRAM": False, "cpu": False, "VRAM": True, "cuda": True}
KINDS = "joined", "left", "notified", "failed"


class _Options(ctypes.Structure):
    _fields_ = fields(
        (c_size_t, "struct_size"),
        (c_char_p, "name key"),
        (c_uint, "port paths"),
        (c_uint64, "timeout"),
        (c_char_p, "nics interface gid"),
    )


class _List(ctypes.Structure):
    _fields_ = fields(
        (c_void_p, "spans"), (c_size_t, "count"), (c_void_p, "indices"), (c_size_t, "chosen")
    )


class _Peer(ctypes.Structure):
    _fields_ = fields(
        (c_size_t, "struct_size"),
        (c_char * 128, "name"),
        (c_uint, "path channels"),
        (c_uint64, "mapped_bytes verbs_bytes tcp_bytes"),
        (c_char * 256, "passed_over"),
    )


class _Event(ctypes.Structure):
    _fields_ = fields(
        (c_int, "kind status"),
        (c_uint64, "peer"),
        (c_void_p, "request"),
        (c_char_p, "name cause"),
        (c_void_p, "data"),
        (c_size_t, "bytes"),
    )


ptr = c_void_p
declare(None, "agent_destroy agent_release agent_event_free", ptr)
declare(None, "agent_export", ptr, ptr)
declare(None, "agent_disconnect", ptr, c_uint64)
declare(c_int, "agent_port agent_descriptor agent_test", ptr)
declare(c_int, "agent_create agent_deregister", ptr, ptr)
declare(c_int, "agent_import", ptr, c_char_p, c_size_t, ptr)
declare(c_int, "agent_connect", ptr, c_char_p, c_uint, ptr)
declare(c_int, "agent_query agent_next_event", ptr, c_uint64, ptr)
declare(c_int, "agent_register", ptr, ptr, c_size_t, c_int, c_uint)
declare(c_int, "agent_prepare", ptr, c_uint64, c_uint, ptr, ptr, ptr)
declare(c_int, "agent_post", ptr, c_char_p, c_size_t)
declare(c_int, "agent_wait", ptr, c_uint64)


class nixlRemoteDisconnectError(Error):
    """The peer has ended, has left, or has not answered in time."""


class nixl_thread_sync_t(enum.Enum):
    """Any threads may call, whichever is chosen."""

    NIXL_THREAD_SYNC_NONE = NIXL_THREAD_SYNC_DEFAULT = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2


class nixlXferTelemetry(NamedTuple):
    """Times are in microseconds. A request's lasts until it was first seen to be done."""

    startTime: int
    postDuration: int
    xferDuration: int
    totalBytes: int
    descCount: int


class Event(NamedTuple):
    kind: str  # one of KINDS
    name: str  # the peer's
    notification: bytes | None
    cause: str  # empty unless something has failed


class nixl_agent_config:
    """Takes NIXL's arguments, and ignores all but the port. The keywords after `*` are gdactl's."""

    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = 8888,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: Any = None,
        sync_mode: Any = None,
        *,
        key: bytes | str | None = None,
        timeout: float = 10,
        path: str | None = None,
        interface: str | None = None,
        nics: str | None = None,
    ) -> None:
        self.port = listen_port if enable_listen_thread else 0
        self.key, self.timeout, self.sync_mode = key, timeout, sync_mode
        self.path = path or os.environ.get("GDA_PATH") or "auto"
        self.interface = interface or os.environ.get("GDA_INTERFACE", "")
        self.nics = nics or os.environ.get("GDA_NICS", "")


def _choose(table: dict[str, Any], name: Any, what: str) -> Any:
    if name not in table:
        raise InvalidError(f"{what} is {name!r}, and not one of {', '.join(map(repr, table))}")
    return table[name]


def _as_bytes(text: bytes | str) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else bytes(text)


def _as_text(name: bytes | str) -> str:
    return name if isinstance(name, str) else name.decode(errors="surrogateescape")


def _check_peer(status: int) -> None:
    if status in GONE:
        raise nixlRemoteDisconnectError(lib.gda_last_error().decode(errors="replace"))
    check(status)


def _slices(timeout: float | None) -> Iterable[int]:
    end = time.monotonic_ns() + (FOREVER if timeout is None else int(timeout * 1e9))
    while (left := end - time.monotonic_ns()) > SLICE:
        yield SLICE
    yield max(left, 0)


class Descriptors:
    """Runs of equal blocks, as rows of address, length, device, stride and count."""

    def __init__(self, source: Any, mem_type: str | None) -> None:
        self.tensors = [source] if hasattr(source, "data_ptr") else None
        if isinstance(source, list) and source and hasattr(source[0], "data_ptr"):
            self.tensors = list(source)
        if self.tensors:
            if any(
                t.device != self.tensors[0].device or not t.is_contiguous() for t in self.tensors
            ):
                raise InvalidError("the tensors must be contiguous, and on one device")
            mem_type = self.tensors[0].device.type
            source = [(t.data_ptr(), t.nbytes, max(t.get_device(), 0)) for t in self.tensors]
        elif not isinstance(source, numpy.ndarray):
            source = [row[:3] if len(row) == 4 else row for row in source]  # the 4th is text
        self.on_gpu = _choose(ON_GPU, mem_type, "mem_type")
        rows = numpy.array(source, numpy.uint64) if len(source) else numpy.empty((0, 3), "u8")
        if rows.ndim != 2 or rows.shape[1] not in (3, 5):
            raise InvalidError("a descriptor is address, length, device, and perhaps stride, count")
        if rows.shape[1] == 3:
            rows = numpy.column_stack((rows, rows[:, 1], numpy.ones(len(rows), "u8")))
        self.rows = rows
        self.ends = numpy.cumsum(rows[:, 4]).astype(numpy.int64)
        self.peer = 0  # of a prepared remote list

    def descCount(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def spans(self, indices: Any) -> Any:
        """The chosen blocks, as the C calls take them."""
        chosen = numpy.asarray(indices).ravel()
        if len(chosen) and (
            chosen.dtype.kind not in "iu" or chosen.min() < 0 or chosen.max() >= self.descCount()
        ):
            raise InvalidError(f"an index is not that of one of the {self.descCount()} blocks")
        chosen = chosen.astype(numpy.int64)
        plain = len(self.rows) == self.descCount() and self.rows[:, 4].all()
        runs = chosen if plain else numpy.searchsorted(self.ends, chosen, side="right")
        address, length, _, stride, count = self.rows[runs].T
        within = count - (self.ends[runs] - chosen).astype(numpy.uint64)
        return numpy.column_stack((address + within * stride, length))


class nixl_xfer_handle:
    def __init__(self, agent: "nixl_agent", peer: int, flags: int, local: Any, remote: Any) -> None:
        self.agent, self.peer, self.request = agent, peer, c_void_p()
        self.notification = b""
        self.bytes, self.count = int(local[:, 1].sum()), len(local)
        self.started = self.posted = self.ended = 0
        lists = [byref(_List(spans.ctypes.data, len(spans))) for spans in (local, remote)]
        check(lib.gda_agent_prepare(agent._open(), peer, flags, *lists, byref(self.request)))

    def _open(self) -> c_void_p:
        self.agent._open()
        if not self.request:
            raise InvalidError("the handle has been released")
        return self.request

    def _state(self, status: int) -> str:
        if status == PENDING:
            return "PROC"
        _check_peer(status)
        self.ended = self.ended or time.monotonic_ns()
        return "DONE"

    def release(self) -> None:
        request, self.request = self.request, c_void_p()
        if self.agent._finalizer.alive and self.agent._pid == os.getpid():
            lib.gda_agent_release(request)

    __del__ = release


def _destroy(agent: c_void_p, pid: int, registered: object) -> None:
    """Holds `registered`, so that its tensors outlive the agent. A forked child has no agent."""
    if pid == os.getpid():
        lib.gda_agent_destroy(agent)


class nixl_agent:
    """Each method's `backends` is ignored: the agent chooses the path to each peer."""

    def __init__(
        self, agent_name: str, nixl_conf: nixl_agent_config | None = None, instantiate_all: Any = 0
    ) -> None:
        config = nixl_conf or nixl_agent_config()
        if not 0 < config.timeout < 2**32 or not 0 <= config.port < 2**16 or "\0" in agent_name:
            raise InvalidError("the timeout, the port or the name is not valid")
        options = _Options(
            ctypes.sizeof(_Options),
            _as_bytes(agent_name),
            hashlib.sha256(_as_bytes(config.key)).digest() if config.key else None,
            config.port,
            sum({_choose(PATHS, name, "path") for name in config.path.split(",")}),
            int(config.timeout * 1e9),
            *(text.encode() or None for text in (config.nics, config.interface)),
            os.environ.get("GDA_GID", "").encode(),
        )
        self.name, self._agent, self._pid = agent_name, c_void_p(), os.getpid()
        self._registered: dict[int, Descriptors] = {}
        self._added: dict[str, tuple[int, Any]] = {}  # each one's peer, and how it was reached
        self._callers: dict[str, int] = {}
        self._notifying: list[tuple[int, c_void_p]] = []
        self._lock = threading.Lock()  # guards the last
        self._connecting = threading.Lock()
        check(lib.gda_agent_create(byref(options), byref(self._agent)))
        self._finalizer = weakref.finalize(self, _destroy, self._agent, self._pid, self._registered)

    def _open(self) -> c_void_p:
        if not self._finalizer.alive or self._pid != os.getpid():
            raise InvalidError("the agent has been closed, or is another process's")
        return self._agent

    def create_backend(self, backend: str, initParams: Any = None) -> None:
        if backend in ("GDS", "GDS_MT", "POSIX", "OBJ", "HF3FS"):
            raise UnsupportedError(f"{backend} is for storage, and this agent moves only memory")

    # Memory

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> Descriptors:
        return descs if isinstance(descs, Descriptors) else Descriptors(descs, mem_type)

    get_reg_descs = get_xfer_descs

    def register_memory(
        self,
        reg_list: Any,
        mem_type: str | None = None,
        backends: Any = None,
        *,
        access: str = "rw",
    ) -> Descriptors:
        """`access` is what peers may do: "r", "w", "rw" or "". It registers all or nothing."""
        descs, flags = self.get_reg_descs(reg_list, mem_type), _choose(ACCESS, access, "access")
        for done, (address, length, device, *_) in enumerate(descs.rows.tolist()):
            gpu = device if descs.on_gpu else -1
            try:
                check(lib.gda_agent_register(self._open(), address, length, gpu, flags))
            except Error:
                self.deregister_memory(Descriptors(descs.rows[:done], "DRAM"))
                raise
            self._registered[address] = descs
        return descs

    def deregister_memory(self, dereg_list: Descriptors, backends: Any = None) -> None:
        for address in dereg_list.rows[:, 0].tolist():
            check(lib.gda_agent_deregister(self._open(), address))
            del self._registered[address]

    # Peers

    def get_agent_metadata(self) -> bytes:
        blob = ctypes.create_string_buffer(BLOB_BYTES)
        lib.gda_agent_export(self._open(), blob)
        return blob.raw

    def _query(self, peer: int) -> _Peer | None:
        info = _Peer(ctypes.sizeof(_Peer))
        return info if lib.gda_agent_query(self._open(), peer, byref(info)) == OK else None

    def _add(self, call: Any, *where: Any) -> str:
        for name, (known, how) in list(self._added.items()):
            if how == where and self._query(known):
                return name
        peer = c_uint64()
        _check_peer(call(self._open(), *where, byref(peer)))
        if not (info := self._query(peer.value)):
            raise nixlRemoteDisconnectError("the peer has gone just after connecting")
        name, spare = _as_text(info.name), 0
        with self._connecting:
            known, how = self._added.get(name, (0, None))
            if how == where and self._query(known):  # another thread was quicker
                spare = peer.value
            else:
                spare, self._added[name] = known, (peer.value, where)
        lib.gda_agent_disconnect(self._open(), spare)
        return name

    def add_remote_agent(self, metadata: bytes) -> str:
        """Connects at once. An agent of the same name that was added before is replaced."""
        return self._add(lib.gda_agent_import, bytes(metadata), len(metadata))

    def remove_remote_agent(self, agent: str | bytes) -> None:
        peer, _ = self._added.pop(_as_text(agent), (0, None))
        self._reap_notifications(peer)
        lib.gda_agent_disconnect(self._open(), peer)

    def _find(self, agent: str | bytes) -> int:
        name = _as_text(agent)
        return self._added.get(name, (0,))[0] or self._callers.get(name, 0)

    def _peer(self, agent: str | bytes) -> int:
        if not (peer := self._find(agent)):
            raise InvalidError(f"no agent named {agent!r} has been added")
        return peer

    def check_remote_metadata(self, agent: str | bytes, descs: Any = None) -> bool:
        return self._query(self._find(agent)) is not None

    def make_connection(self, remote_agent: str | bytes, backends: Any = None) -> None:
        self._peer(remote_agent)

    # Requests

    def prep_xfer_dlist(
        self, agent_name: str, xfer_list: Any, mem_type: str | None = None, backends: Any = None
    ) -> Descriptors:
        prepared = Descriptors(self.get_xfer_descs(xfer_list, mem_type).rows, "DRAM")
        if agent_name not in ("", "NIXL_INIT_AGENT"):
            if _as_text(agent_name) == self.name and not self._find(agent_name):
                self.add_remote_agent(self.get_agent_metadata())
            prepared.peer = self._peer(agent_name)
        return prepared

    def release_dlist_handle(self, handle: Descriptors) -> None:
        """A prepared list holds nothing but Python's own memory."""

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: Descriptors,
        local_indices: Any,
        remote_xfer_side: Descriptors,
        remote_indices: Any,
        notif_msg: bytes | str = b"",
        backends: Any = None,
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        if local_xfer_side.peer or not remote_xfer_side.peer:
            raise InvalidError("the first list must be prepared as local, the second for a peer")
        handle = nixl_xfer_handle(
            self,
            remote_xfer_side.peer,
            _choose(OPERATIONS, operation, "operation"),
            local_xfer_side.spans(local_indices),
            remote_xfer_side.spans(remote_indices),
        )
        handle.notification = _as_bytes(notif_msg)
        return handle

    def initialize_xfer(
        self,
        operation: str,
        local_descs: Descriptors,
        remote_descs: Descriptors,
        remote_agent: str,
        notif_msg: bytes | str = b"",
        backends: Any = None,
    ) -> nixl_xfer_handle:
        return self.make_prepped_xfer(
            operation,
            self.prep_xfer_dlist("", local_descs),
            numpy.arange(local_descs.descCount()),
            self.prep_xfer_dlist(remote_agent, remote_descs),
            numpy.arange(remote_descs.descCount()),
            notif_msg,
        )

    def transfer(self, handle: nixl_xfer_handle, notif_msg: bytes | str = b"") -> str:
        text = _as_bytes(notif_msg) or handle.notification
        started = time.monotonic_ns()
        _check_peer(lib.gda_agent_post(handle._open(), text or None, len(text)))
        handle.started, handle.posted, handle.ended = started, time.monotonic_ns(), 0
        return "PROC"

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        """Returns "PROC" or "DONE", and raises why the request has failed."""
        return handle._state(lib.gda_agent_test(handle._open()))

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        if self.check_xfer_state(handle) != "DONE":
            raise InvalidError("the request is still running")
        times = handle.started, handle.posted - handle.started, handle.ended - handle.started
        start, post, whole = (each // 1000 for each in times)
        return nixlXferTelemetry(start, post, whole, handle.bytes, handle.count)

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        """Returns the name of the path to its peer."""
        if not (info := self._query(handle.peer)):
            raise nixlRemoteDisconnectError("the peer has gone")
        return str(lib.gda_path_name(info.path).decode())

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        handle.release()

    # Notifications

    def _reap_notifications(self, awaited: int | None = 0) -> None:
        """First waits a little for those to one peer, or with None for all."""
        end = time.monotonic_ns() + LAST_NOTIFICATIONS_SECONDS * 10**9
        with self._lock:
            running, self._notifying = self._notifying, []
        for peer, request in running:
            left = max(end - time.monotonic_ns(), 0) if awaited in (peer, None) else 0
            if lib.gda_agent_wait(request, left) != PENDING:
                lib.gda_agent_release(request)
                continue
            with self._lock:
                self._notifying.append((peer, request))

    def send_notif(
        self, remote_agent_name: str | bytes, notif_msg: bytes | str, backend: Any = None
    ) -> None:
        """Does not wait for the peer."""
        peer, text, request = self._peer(remote_agent_name), _as_bytes(notif_msg), c_void_p()
        check(lib.gda_agent_prepare(self._open(), peer, 0, None, None, byref(request)))
        self._reap_notifications()
        try:
            _check_peer(lib.gda_agent_post(request, text, len(text)))
        finally:
            with self._lock:
                self._notifying.append((peer, request))

    def get_new_notifs(self, backends: Any = None) -> dict[str, list[bytes]]:
        """Drops the events that are not notifications."""
        found: dict[str, list[bytes]] = {}
        for event in self.get_events():
            if event.kind == "notified":
                found.setdefault(event.name, []).append(event.notification or b"")
        return found

    # The rest are not NIXL's.

    @property
    def port(self) -> int:
        return int(lib.gda_agent_port(self._open()))

    def connect(self, host: str, port: int) -> str:
        """As add_remote_agent, for an agent that was given the same key."""
        if not 0 < port < 2**16:
            raise InvalidError(f"{port} is not a port")
        return self._add(lib.gda_agent_connect, host.encode(), port)

    def wait(self, handle: nixl_xfer_handle, timeout: float | None = None) -> str:
        """As check_xfer_state, once the request has ended or the seconds have passed."""
        status = PENDING
        for nanoseconds in _slices(timeout):
            if (status := lib.gda_agent_wait(handle._open(), nanoseconds)) != PENDING:
                break
        return handle._state(status)

    def _next_event(self, nanoseconds: int) -> Event | None:
        taken = POINTER(_Event)()
        if lib.gda_agent_next_event(self._open(), nanoseconds, byref(taken)) != OK:
            return None
        raw = taken.contents
        data = ctypes.string_at(raw.data, raw.bytes) if raw.data else None
        event = Event(KINDS[raw.kind], _as_text(raw.name), data, raw.cause.decode(errors="replace"))
        if event.kind == "joined":
            self._callers[event.name] = raw.peer
        elif event.kind == "left" and self._callers.get(event.name) == raw.peer:
            del self._callers[event.name]
        lib.gda_agent_event_free(taken)
        return event

    def get_events(self, timeout: float | None = 0) -> list[Event]:
        """Waits that many seconds for the first. A peer that has joined can then be named."""
        first = next(filter(None, map(self._next_event, _slices(timeout))), None)
        return [first, *iter(lambda: self._next_event(0), None)] if first else []

    def fileno(self) -> int:
        """Readable while there is an event."""
        return int(lib.gda_agent_descriptor(self._open()))

    def close(self) -> None:
        if self._finalizer.alive and self._pid == os.getpid():
            self._reap_notifications(None)
        self._finalizer()

    def __enter__(self) -> "nixl_agent":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def install() -> None:
    """Has later imports of nixl, nixl._api and nixl._bindings give this module."""
    for name in ("nixl", "nixl._api", "nixl._bindings"):
        sys.modules[name] = sys.modules[__name__]
