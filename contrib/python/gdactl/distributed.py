"""The torch.distributed backend "gdactl", for CPU tensors. Importing this registers it.

Each group is a job of independent ranks. The methods' names and arguments are PyTorch's.
"""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _create_work_from_future

from ._comm import Op, create_job_id, join
from ._errors import InvalidError, UnsupportedError

Tensors = list[torch.Tensor]
Pairs = Iterable[tuple[torch.Tensor, int]]
OPS: dict[Any, Op] = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.PRODUCT: "prod",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.AVG: "avg",
}


def op_of(opts: Any) -> Op:
    kind = opts.reduceOp.op if opts else dist.ReduceOp.SUM
    if kind not in OPS:
        raise UnsupportedError(f"gdactl has no reduction {kind.name}")
    return OPS[kind]


def finished(result: Tensors) -> dist.Work:
    future: torch.futures.Future[Tensors] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


class Transfer(dist.Work):
    """A send or a receive, which runs with all the others that are queued once one is awaited."""

    def __init__(self, group: Group, tensor: torch.Tensor, peer: int, receive: bool) -> None:
        super().__init__()
        self.group, self.part, self.receive = group, (tensor, peer), receive
        self.queued = True
        self.error: BaseException | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.queued:
            self.group.flush()
        if self.error:
            raise self.error
        return True

    def is_completed(self) -> bool:
        return self.wait()


class Group(Backend):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        # A store may outlive a group, and the next one of that name must not find the old id.
        key = f"gdactl-{store.add(f'gdactl-joins-{rank}', 1)}"
        if rank == 0:
            store.set(key, create_job_id().hex())
        self.comm = join(
            memory="host",
            timeout=timeout.total_seconds(),
            independent=True,
            rank=rank,
            size=size,
            job_id=bytes.fromhex(store.get(key).decode()),
        )
        self.queue: list[Transfer] = []

    def flush(self) -> None:
        queue, self.queue = self.queue, []
        if not queue:
            return
        try:
            sends = [each.part for each in queue if not each.receive]
            self.comm.send_recv(sends, [each.part for each in queue if each.receive])
        except BaseException as error:
            for each in queue:
                each.error = error
            raise
        finally:
            for each in queue:
                each.queued = False

    def enqueue(self, tensors: Tensors, peer: int, tag: int, receive: bool) -> dist.Work:
        if tag:
            raise UnsupportedError("gdactl matches sends and receives in order, and takes no tag")
        self.queue.append(Transfer(self, tensors[0], peer, receive))
        return self.queue[-1]

    def exchange(self, sends: Pairs, recvs: Pairs, result: Tensors) -> dist.Work:
        self.flush()
        self.comm.send_recv(sends, recvs)
        return finished(result)

    def by_rank(self, tensors: Iterable[torch.Tensor]) -> Pairs:
        pairs = [(tensor, rank) for rank, tensor in enumerate(tensors)]
        if len(pairs) != self.comm.size:
            raise InvalidError(f"there are {len(pairs)} tensors for {self.comm.size} ranks")
        return pairs

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> dist.Work:
        return self.enqueue(tensors, peer, tag, receive=False)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> dist.Work:
        return self.enqueue(tensors, peer, tag, receive=True)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        self.flush()
        for tensor in tensors:
            self.comm.all_reduce(tensor, op=op_of(opts))
        return finished(tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> dist.Work:
        self.flush()
        self.comm.reduce(tensors[0], root=opts.rootRank, op=op_of(opts))
        return finished(tensors)

    def broadcast(self, tensors: Tensors, opts: Any) -> dist.Work:
        self.flush()
        self.comm.broadcast(tensors[0], root=opts.rootRank)
        return finished(tensors)

    def barrier(self, opts: Any = None) -> dist.Work:
        self.flush()
        self.comm.barrier()
        return finished([])

    def all_gather_single_coalesced(
        self, outs: Tensors, ins: Tensors, opts: Any = None
    ) -> dist.Work:
        self.flush()
        for out, tensor in zip(outs, ins, strict=True):
            self.comm.all_gather(tensor, out)
        return finished(outs)

    def reduce_scatter_single_coalesced(
        self, outs: Tensors, ins: Tensors, opts: Any = None
    ) -> dist.Work:
        self.flush()
        for out, tensor in zip(outs, ins, strict=True):
            self.comm.reduce_scatter(tensor, out, op=op_of(opts))
        return finished(outs)

    def all_gather_single(
        self, out: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> dist.Work:
        return self.all_gather_single_coalesced([out], [tensor], opts)

    def reduce_scatter_single(
        self, out: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> dist.Work:
        return self.reduce_scatter_single_coalesced([out], [tensor], opts)

    def reduce_scatter(self, outs: Tensors, ins: list[Tensors], opts: Any = None) -> dist.Work:
        if any(tensor.numel() != outs[0].numel() for tensor in ins[0]):
            raise UnsupportedError("gdactl's reduce_scatter takes only tensors of one size")
        return self.reduce_scatter_single(outs[0], torch.cat([x.flatten() for x in ins[0]]), opts)

    def allgather(self, outs: list[Tensors], ins: Tensors, opts: Any = None) -> dist.Work:
        return self.alltoall(outs[0], ins * self.comm.size)

    def alltoall(self, outs: Tensors, ins: Tensors, opts: Any = None) -> dist.Work:
        return self.exchange(self.by_rank(ins), self.by_rank(outs), outs)

    def all_to_all_single(
        self,
        out: torch.Tensor,
        tensor: torch.Tensor,
        out_sizes: list[int],
        in_sizes: list[int],
        opts: Any = None,
    ) -> dist.Work:
        def parts(whole: torch.Tensor, sizes: list[int]) -> Pairs:
            return self.by_rank(
                whole.split(sizes or [len(whole) // self.comm.size] * self.comm.size)
            )

        return self.exchange(parts(tensor, in_sizes), parts(out, out_sizes), [out])

    def gather(self, outs: list[Tensors], ins: Tensors, opts: Any) -> dist.Work:
        mine = self.by_rank(outs[0]) if opts.rootRank == self.comm.rank else []
        return self.exchange([(ins[0], opts.rootRank)], mine, [out for out, _ in mine])

    def scatter(self, outs: Tensors, ins: list[Tensors], opts: Any) -> dist.Work:
        mine = self.by_rank(ins[0]) if opts.rootRank == self.comm.rank else []
        return self.exchange(mine, [(outs[0], opts.rootRank)], outs)

    allreduce_coalesced = allreduce

    def shutdown(self) -> None:
        with self.comm:
            self.flush()

    def abort(self) -> None:
        self.comm.abort()

    def getBackendName(self) -> str:
        return "gdactl"


def register() -> None:
    """The entry point through which PyTorch finds the backend by its name."""
    if not hasattr(dist.Backend, "GDACTL"):
        dist.Backend.register_backend("gdactl", Group, devices=["cpu"])


register()
