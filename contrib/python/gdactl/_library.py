"""Loads the C libraries, and declares the structs and calls that the package uses."""

import ctypes
import struct
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

PREFIX: Path = Path(__file__).resolve().parent

# In the order of gda_type, gda_op and gda_memory.
TYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64", "bfloat16"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
)
OPS = "sum", "prod", "max", "min", "avg"
MEMORIES = None, "host", "gpu"
REDUCE_SCATTER, ALL_REDUCE, ALL_GATHER, BROADCAST, REDUCE, ALL_TO_ALL = range(5, 11)  # gda_func
MAPPED_PATH, TCP_PATH = 1, 8
RDMA_PATHS = 4, 2  # verbs, and direct, which needs all that verbs does
REDUCE_ORDER_TREE = 2
JOB_ID_BYTES = 128


def fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class JobOptions(ctypes.Structure):
    _fields_ = fields(
        (c_size_t, "struct_size"),
        (c_int, "rank size local_rank"),
        (c_char_p, "address id"),
        (POINTER(c_int), "gpu"),
        (c_uint, "memory paths channels blocks"),
        (c_uint64, "timeout liveness"),
        (c_char_p, "nics topology"),
        (c_uint, "team_size first_port last_port traffic_class service_level"),
        (c_char_p, "interface gid"),
        (c_uint, "doorbell"),
        (POINTER(c_int), "peers"),
        (c_int, "peer_count"),
        (c_bool, "independent"),
        (c_void_p, "warn"),
        (POINTER(c_int), "cancel"),
        (c_char_p, "trace"),
        (c_uint, "debug graph_register"),
        (c_uint64, "retry_time"),
        (c_uint, "mtu pkey nic_atomics gpudirect failover peer_access queues"),
        (c_uint, "reduce_order reduce_radix bootstrap graph_mixing cross_nic"),
    )


class Transfer(ctypes.Structure):
    _fields_ = fields(
        (c_void_p, "data"), (c_size_t, "count"), (c_int, "type peer"), (c_bool, "receive")
    )


# Makes a gda_collective from func, send, recv, count, type, op, root and parts.
pack_collective = struct.Struct("iPPNiiiP").pack


def load() -> ctypes.CDLL:
    """The dataplane's calls are found through ctrl, which links it."""
    for path in PREFIX.glob("lib*/libgdactl-ctrl.so.*"):
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise ImportError(f"gdactl needs a library that this system lacks: {error}") from None
    raise ImportError(f"{PREFIX} holds no library: install the package with pip")


def declare(result: Any, names: str, *arguments: Any) -> None:
    for name in names.split():
        call = getattr(lib, f"gda_{name}")
        call.restype, call.argtypes = result, arguments


lib = load()
ptr = c_void_p
declare(c_char_p, "version last_error")
declare(c_char_p, "path_name", c_uint)
declare(c_char_p, "comm_passed_over", ptr, c_uint)
declare(None, "comm_abort", ptr, c_char_p)
declare(c_int, "comm_rank comm_size comm_gpu comm_status job_leave window_free mem_free", ptr)
declare(c_int, "private_isolate_copies", ptr)
declare(c_bool, "private_lacks_peer_access", ptr)
declare(c_int, "job_id_create job_join comm_barrier comm_sync", ptr, ptr)
declare(c_int, "comm_split", ptr, c_int, c_int, ptr)
declare(c_int, "comm_share", ptr, ptr, c_size_t, ptr)
declare(c_int, "job_exclude", ptr, ptr, c_int, ptr, ptr)
declare(c_int, "private_run", c_char_p, ptr, ptr)
declare(c_int, "send_recv", ptr, c_size_t, ptr, ptr, ptr)
declare(c_int, "private_send_recv_overlapping", ptr, c_size_t, ptr, ptr)
declare(c_int, "mem_alloc", c_int, c_size_t, ptr)
declare(c_int, "window_register", ptr, ptr, c_size_t, ptr)
