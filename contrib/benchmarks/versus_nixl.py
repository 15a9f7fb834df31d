"""Times scattered pages between two processes through gdactl's transfer agent, NIXL, Mooncake and
a bare socket, and checks them. Prints each one's median rate, and both processes' CPU time.

usage: versus_nixl.py [--page BYTES] [--pages N] [--rounds N] [ENGINE...]

Mooncake listens on every address, so this runs only in a network namespace that has nothing but
loopback: unshare -rn sh -c 'ip link set lo up; python3 versus_nixl.py'
"""

import argparse
import importlib
import multiprocessing.connection
import os
import socket
import statistics
import sys
import time
import timeit
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.queues import SimpleQueue

import numpy

ENGINES = "socket", "gdactl-tcp", "nixl-tcp", "mooncake-tcp", "memcpy", "gdactl", "nixl"
TRIALS = 3  # of each engine, in turns


class Agent:
    """gdactl or NIXL, through the same calls."""

    def __init__(self, engine: str, name: str, pool: numpy.ndarray) -> None:
        os.environ.update(UCX_NET_DEVICES="lo", GDA_INTERFACE="lo")
        if engine.endswith("-tcp"):
            # Where there is a GPU, NIXL refuses to start without the second.
            os.environ.update(UCX_TLS="tcp,cuda_copy", GDA_PATH="tcp")
        module = importlib.import_module("nixl._api" if "nixl" in engine else "gdactl.nixl")
        self.agent = module.nixl_agent(name, module.nixl_agent_config())
        self.agent.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
        self.contact = self.agent.get_agent_metadata()

    def prepare(
        self, contact: bytes | str, operation: str, ours: list[int], theirs: list[int], page: int
    ) -> Callable[[], None]:
        agent = self.agent
        self.lists: list[object] = []  # which the request uses
        for name, addresses in (
            ("NIXL_INIT_AGENT", ours),
            (agent.add_remote_agent(contact), theirs),
        ):
            rows = [(address, page, 0) for address in addresses]
            self.lists += (
                agent.prep_xfer_dlist(name, rows, "DRAM"),
                numpy.arange(len(rows), dtype="i4"),
            )
        request = agent.make_prepped_xfer(operation, *self.lists)

        def move() -> None:
            agent.transfer(request)
            if hasattr(agent, "wait"):
                agent.wait(request)
            while agent.check_xfer_state(request) == "PROC":  # which drives NIXL
                pass

        return move


class Mooncake:
    def __init__(self, engine: str, name: str, pool: numpy.ndarray) -> None:
        os.environ.update(MC_FORCE_TCP="1", MC_TCP_BIND_ADDRESS="127.0.0.1", GLOG_minloglevel="2")
        # By default it refuses so long a list.
        os.environ["MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER"] = "16384"
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert self.engine.register_memory(pool.ctypes.data, pool.nbytes) == 0
        self.contact = f"127.0.0.1:{self.engine.get_rpc_port()}"

    def prepare(
        self, contact: bytes | str, operation: str, ours: list[int], theirs: list[int], page: int
    ) -> Callable[[], None]:
        call = getattr(self.engine, f"batch_transfer_sync_{operation.lower()}")
        lengths = [page] * len(ours)

        def move() -> None:
            assert call(contact, ours, theirs, lengths) == 0

        return move


def make_pool(args: Namespace, side: int, operation: str) -> tuple[numpy.ndarray, ...]:
    """Returns the pool, the order of its pages, and what the first half of those should hold."""
    pool = numpy.zeros((2 * args.pages, args.page // 8), numpy.uint64)
    order = numpy.random.default_rng(side).permutation(len(pool))[: args.pages]
    data = numpy.arange(1, args.pages * args.page // 8 + 1, dtype="u8").reshape(args.pages, -1)
    pool[:] = 0
    if (side == 0) == (operation == "WRITE"):
        pool[order] = data
    return pool, order, data


def stream(connection: socket.socket, views: list[memoryview], sends: bool) -> None:
    """Moves the pages in calls of 64, and then a byte the other way."""
    for first in range(0, len(views), 64):
        batch = views[first : first + 64]
        if sends:
            connection.sendmsg(batch)
        else:
            connection.recvmsg_into(batch, 0, socket.MSG_WAITALL)
    if sends:
        connection.recv(1)
    else:
        connection.send(b".")


def open_socket(side: int, pipe: Connection) -> socket.socket:
    if side:
        listener = socket.create_server(("127.0.0.1", 0))
        pipe.send(listener.getsockname())
        connection = listener.accept()[0]
    else:
        connection = socket.create_connection(pipe.recv())
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    return connection


def run_side(
    args: Namespace, engine: str, operation: str, side: int, pipe: Connection, results: SimpleQueue
) -> None:
    """Side 0 makes the requests."""
    pool, order, data = make_pool(args, side, operation)
    addresses = (pool.ctypes.data + order * args.page).tolist()
    move: Callable[[], object] | None = None
    if engine == "socket":
        views, sends = [pool[page].data for page in order], (side == 0) == (operation == "WRITE")
        move = partial(stream, open_socket(side, pipe), views, sends)
    elif engine == "memcpy":
        pool[order] = data
        move = None if side else partial(numpy.take, pool, order, 0, data, "clip")
    else:
        own = (Mooncake if "mooncake" in engine else Agent)(engine, f"side {side}", pool)
        if side:
            pipe.send((own.contact, addresses))
        else:
            contact, theirs = pipe.recv()
            move = own.prepare(contact, operation, addresses, theirs, args.page)
    if move:
        move()
    meet(pipe)
    cpu = time.process_time()
    times = timeit.repeat(move, number=1, repeat=args.rounds) if move else []
    meet(pipe)
    results.put((side, times, time.process_time() - cpu, bool((pool[order] == data).all())))
    meet(pipe)
    os._exit(0)


def meet(pipe: Connection) -> None:
    pipe.send(None)
    pipe.recv()


def trial(args: Namespace, engine: str, operation: str) -> tuple[float, float]:
    """Returns a request's seconds, and its CPU seconds."""
    context = multiprocessing.get_context("fork")
    results, pipes = context.SimpleQueue(), context.Pipe()
    sides = [
        context.Process(target=run_side, args=(args, engine, operation, side, pipes[side], results))
        for side in (0, 1)
    ]
    for process in sides:
        process.start()
    multiprocessing.connection.wait([process.sentinel for process in sides], 60)
    for process in sides:
        process.kill()
        process.join()
    found = sorted(results.get() for _ in sides if not results.empty())
    if len(found) < 2 or not all(right for *_, right in found):
        sys.exit(f"{engine} has failed, or has moved a wrong page")
    return statistics.median(found[0][1]), (found[0][2] + found[1][2]) / args.rounds


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--page", type=int, default=16384)
    parser.add_argument("--pages", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("engines", nargs="*", default=ENGINES)
    args = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this in a network namespace that has only loopback")
    print(f"{'':14}{'':6}{'GB/s':>6}{'least':>7}{'most':>7}{'CPU ms':>8}")
    for operation in ("WRITE", "READ"):
        turns = [[trial(args, each, operation) for each in args.engines] for _ in range(TRIALS)]
        for engine, trials in zip(args.engines, zip(*turns, strict=True), strict=True):
            rates = sorted(args.page * args.pages / seconds / 1e9 for seconds, _ in trials)
            cpu = statistics.median(cpu for _, cpu in trials) * 1e3
            print(
                f"{engine:14}{operation:6}{statistics.median(rates):6.2f}{rates[0]:7.2f}"
                f"{rates[-1]:7.2f}{cpu:8.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
