"""The torch.distributed backend "gdactl". Importing this registers it.

Each of a group's communicators is a job of independent ranks. The methods' names and arguments are
PyTorch's.
"""

from __future__ import annotations

import inspect
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from datetime import timedelta
from operator import is_not
from typing import Any

import torch
import torch.distributed as dist
from _gdactl_torch import register
from torch import Tensor
from torch._C._distributed_c10d import Backend, _create_work_from_future

from ._comm import Comm, Op, Pairs, create_job_id, join
from ._errors import AbortedError, InvalidError, UnsupportedError
from ._queues import GpuQueue, HostQueue, Tensors, Work

Queue = HostQueue | GpuQueue
Body = Callable[[Comm, Tensors, Tensors], None]  # is given contiguous outputs and inputs
HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14"
PREMUL_SUM = int(dist.ReduceOp.PREMUL_SUM)
OPS: dict[int, Op] = {  # by number, since PyTorch's enum takes microseconds to compare
    int(dist.ReduceOp.SUM): "sum",
    int(dist.ReduceOp.PRODUCT): "prod",
    int(dist.ReduceOp.MAX): "max",
    int(dist.ReduceOp.MIN): "min",
    int(dist.ReduceOp.AVG): "avg",
    PREMUL_SUM: "sum",
}


def reduction(opts: Any) -> Callable[..., None]:
    """Gives a function that makes a call of Comm, such as Comm.reduce, with this operation."""
    given = opts.reduceOp if opts else dist.ReduceOp(dist.ReduceOp.SUM)
    kind = int(given.op)
    if kind not in OPS:
        raise UnsupportedError(f"gdactl has no reduction {given.op.name}")
    op = OPS[kind]
    factor = given.__getstate__()[1] if kind == PREMUL_SUM else None

    def reduce(call: Callable[..., None], tensor: Tensor, out: Tensor, **more: int) -> None:
        if factor is not None:
            call((tensor.detach() * factor).to(tensor.dtype), out, op=op, **more)
        elif tensor.dtype is torch.bool and op != "avg":
            own = "max" if op == "sum" else op
            call(tensor.view(torch.uint8), out.view(torch.uint8), op=own, **more)
        else:
            call(tensor, None if out is tensor else out, op=op, **more)

    return reduce


def copy_into(outs: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    with torch.inference_mode():  # in which any tensor may be written, unseen by autograd
        for out, source in zip(outs, sources, strict=True):
            if out is not source:
                out.copy_(source.view(out.shape))


def send_recv(comm: Comm, sends: Pairs, recvs: Pairs) -> None:
    comm._send_recv(sends, recvs, buffered=True)


def by_rank(comm: Comm, tensors: Iterable[Tensor]) -> list[tuple[Tensor, int]]:
    pairs = [(tensor, rank) for rank, tensor in enumerate(tensors)]
    if len(pairs) != comm.size:
        raise InvalidError(f"there are {len(pairs)} tensors for {comm.size} ranks")
    return pairs


def all_gather(comm: Comm, outs: Tensors, tensor: Tensor) -> None:
    if any(out.numel() != tensor.numel() for out, _ in by_rank(comm, outs)):
        send_recv(comm, by_rank(comm, [tensor] * comm.size), by_rank(comm, outs))
        return
    whole = outs[0].new_empty(comm.size, tensor.numel())
    comm.all_gather(tensor, whole)
    copy_into(outs, whole)


def is_async(opts: Any) -> bool:
    return opts is None or opts.asyncOp


class Batch(Work):
    """Sends and receives that have yet to start together, and the works that stand for them."""

    def __init__(self, group: Calls) -> None:
        super().__init__([])
        self.group = group
        self.sends: list[tuple[Tensor, int]] = []
        self.recvs: list[tuple[Tensor, int]] = []
        self.works: list[Work] = []
        self.error: BaseException | None = None

    def start(self, async_op: bool = True) -> None:
        sends, recvs, self.sends, self.recvs = self.sends, self.recvs, [], []
        try:
            for device in dict.fromkeys(tensor.device for tensor, _ in sends + recvs):
                parts = ([x for x in pairs if x[0].device == device] for pairs in (sends, recvs))
                self.works.append(self.group.exchange(*parts, async_op=async_op))
        except BaseException as error:
            self.error = error
            raise

    def started(self, async_op: bool) -> list[Work]:
        self.start(async_op)
        if self.error:
            raise self.error
        return self.works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all([work.wait(timeout) for work in self.started(async_op=bool(timeout))])

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self.started(async_op=True))

    def result(self) -> Tensors:
        return [tensor for work in self.works for tensor in work.result()]

    def get_future(self) -> torch.futures.Future[Tensors]:
        works = self.started(async_op=True)
        return works[-1].get_future() if works else super().get_future()


class Calls:
    """What a group does, whichever of PyTorch's classes it is."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.ids, self.seconds = store, timeout.total_seconds()
        # At once, since its first call may be a send, which the other ranks do not see.
        self.host = HostQueue(self.join("cpu", rank, size, memory="host"))
        self.gpus: dict[tuple[int, int | None], GpuQueue] = {}  # by device, and a pair's peer
        self.batch: Batch | None = None
        self.coalescing = False
        self.collectives = 0

    def join(self, name: str, rank: int, size: int, **where: Any) -> Comm:
        # A store may outlive a group, and the next one of that name must not find the old id.
        key = f"gdactl-{name}-{self.ids.add(f'gdactl-{name}-joins-{rank}', 1)}"
        if rank == 0:
            self.ids.set(key, create_job_id().hex())
        job_id, cpus = bytes.fromhex(self.ids.get(key).decode()), os.sched_getaffinity(0)
        comm = join(
            timeout=self.seconds, independent=True, rank=rank, size=size, job_id=job_id, **where
        )
        os.sched_setaffinity(0, cpus)  # joining binds the thread to those near its GPU
        comm._keeps_tensors = False
        return comm

    def gpu_queue(self, gpu: int, peer: int | None = None) -> GpuQueue:
        """As with NCCL, a send outside a batch has a communicator of only its two ranks."""
        if (gpu, peer) not in self.gpus:
            self.host.comm._open()
            name, rank, size = "cuda", self.host.comm.rank, self.host.comm.size
            if torch.cuda.is_current_stream_capturing():
                raise UnsupportedError("make a group's first call before capturing a graph")
            if peer is not None:
                name, rank, size = f"{min(rank, peer)}-{max(rank, peer)}", int(rank > peer), 2
            self.gpus[gpu, peer] = GpuQueue(self.join(name, rank, size, memory="gpu", gpu=gpu))
        return self.gpus[gpu, peer]

    def queue_for(self, tensor: Tensor) -> Queue:
        if tensor.is_sparse:
            raise UnsupportedError("gdactl takes no sparse tensors")
        return self.gpu_queue(tensor.get_device()) if tensor.is_cuda else self.host

    def submit(
        self, body: Body, outs: Tensors, ins: Tensors, async_op: bool, queue: Queue | None = None
    ) -> Work:
        queue = queue or self.queue_for((outs or ins)[0])

        def call(comm: Comm) -> None:
            staged = [tensor.contiguous() for tensor in outs]
            body(comm, staged, [tensor.contiguous() for tensor in ins])
            if any(map(is_not, outs, staged)):
                copy_into(outs, staged)

        return queue.submit(call, outs, ins, async_op)

    def collective(self, body: Body, outs: Tensors, ins: Tensors, opts: Any) -> Work:
        self.flush()
        self.collectives += 1
        if not outs and not ins:
            return Work([])
        work = self.submit(body, outs, ins, is_async(opts))
        if self.batch:
            self.batch.works.append(work)
        return work

    def exchange(
        self, sends: Pairs, recvs: Pairs, *, async_op: bool, queue: Queue | None = None
    ) -> Work:
        targets, sources = [peer for _, peer in sends], [peer for _, peer in recvs]

        def body(comm: Comm, outs: Tensors, ins: Tensors) -> None:
            send_recv(comm, zip(ins, targets, strict=True), zip(outs, sources, strict=True))

        return self.submit(body, [x for x, _ in recvs], [x for x, _ in sends], async_op, queue)

    def transfer(self, tensor: Tensor, peer: int, tag: int, receive: bool) -> Work:
        own = self.host.comm.rank
        self.host.comm._peer("peer", peer)
        if tag and not tensor.is_cuda:  # NCCL's programs expect a tag to be ignored
            raise UnsupportedError("gdactl matches sends and receives in order, and takes no tag")
        if tensor.is_cuda and not self.coalescing:
            if peer == own:
                raise InvalidError("a rank can send to itself only in a batch")
            pairs = [(tensor, int(peer > own))]
            sends, recvs = ([], pairs) if receive else (pairs, [])
            queue = self.gpu_queue(tensor.get_device(), peer)
            return self.exchange(sends, recvs, async_op=True, queue=queue)
        batch = self.open_batch()
        (batch.recvs if receive else batch.sends).append((tensor, peer))
        return batch

    def open_batch(self) -> Batch:
        if self.batch is None or not (self.coalescing or self.batch.sends or self.batch.recvs):
            self.batch = Batch(self)
        return self.batch

    def flush(self) -> None:
        if self.batch and not self.coalescing:
            self.end_coalescing()

    def start_coalescing(self) -> None:
        self.open_batch()
        self.coalescing = True

    def end_coalescing(self) -> Work:
        batch, self.batch, self.coalescing = self.batch or Batch(self), None, False
        batch.start()
        return batch

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self.transfer(tensors[0], peer, tag, receive=False)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self.transfer(tensors[0], peer, tag, receive=True)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        raise UnsupportedError("gdactl receives only from a named rank")

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        reduce = reduction(opts)

        def body(comm: Comm, outs: Tensors, _: Tensors) -> None:
            for tensor in outs:
                reduce(comm.all_reduce, tensor, tensor)

        return self.collective(body, tensors, [], opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        reduce, root = reduction(opts), opts.rootRank
        return self.collective(
            lambda comm, outs, _: reduce(comm.reduce, outs[0], outs[0], root=root),
            tensors,
            [],
            opts,
        )

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        root = opts.rootRank if opts else 0
        return self.collective(
            lambda comm, outs, _: comm.broadcast(outs[0], root=root), tensors, [], opts
        )

    def barrier(self, opts: Any = None) -> Work:
        """As with NCCL, it also follows the work that is queued on the group's GPU."""
        self.flush()
        events = [
            stream.record_event()
            for (gpu, peer), queue in self.gpus.items()
            if peer is None
            for stream in (queue.stream, torch.cuda.current_stream(gpu))
        ]
        if not events:
            return self.connecting_barrier(opts)

        def call(comm: Comm) -> None:
            for event in events:
                event.synchronize()
            comm.barrier()

        return self.host.submit(call, [], [], is_async(opts))

    def connecting_barrier(self, opts: Any) -> Work:
        """Programs count on NCCL's barrier to connect the GPUs before a batch of only some ranks.
        Each rank must have a GPU. One must have chosen it, since all begin with GPU 0."""
        gpu, chosen = -1, False
        if not is_async(opts) and opts.device_ids and torch.cuda.is_available():
            gpu, chosen = opts.device_ids[0], True
        elif not is_async(opts) and torch.cuda.is_initialized():
            gpu = torch.cuda.current_device()
            chosen = gpu > 0 or torch.cuda.device_count() == 1
        votes = torch.tensor([gpu < 0, chosen], dtype=torch.uint8, device="cpu")

        def call(comm: Comm) -> None:
            comm.barrier()  # so that an error names the program's call
            comm.all_reduce(votes, op="max")

        work = self.host.submit(call, [], [], is_async(opts))
        if gpu >= 0 and votes.tolist() == [False, True]:
            self.gpu_queue(gpu)
        return work

    def all_gather_single_coalesced(self, outs: Tensors, ins: Tensors, opts: Any = None) -> Work:
        def body(comm: Comm, outs: Tensors, ins: Tensors) -> None:
            for out, tensor in zip(outs, ins, strict=True):
                comm.all_gather(tensor, out)

        return self.collective(body, outs, ins, opts)

    def all_gather_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([out], [tensor], opts)

    def allgather(self, outs: list[Tensors], ins: Tensors, opts: Any = None) -> Work:
        return self.collective(
            lambda comm, outs, ins: all_gather(comm, outs, ins[0]), outs[0], ins, opts
        )

    def allgather_coalesced(self, outs: list[Tensors], ins: Tensors, opts: Any = None) -> Work:
        def body(comm: Comm, outs: Tensors, ins: Tensors) -> None:
            for i, tensor in enumerate(ins):
                all_gather(comm, outs[i :: len(ins)], tensor)

        return self.collective(body, [out for each in outs for out in each], ins, opts)

    def reduce_scatter_single_coalesced(
        self, outs: Tensors, ins: Tensors, opts: Any = None
    ) -> Work:
        reduce = reduction(opts)

        def body(comm: Comm, outs: Tensors, ins: Tensors) -> None:
            for out, tensor in zip(outs, ins, strict=True):
                reduce(comm.reduce_scatter, tensor, out)

        return self.collective(body, outs, ins, opts)

    def reduce_scatter_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([out], [tensor], opts)

    def reduce_scatter(self, outs: Tensors, ins: list[Tensors], opts: Any = None) -> Work:
        reduce = reduction(opts)

        def body(comm: Comm, outs: Tensors, ins: Tensors) -> None:
            if all(tensor.numel() == outs[0].numel() for tensor, _ in by_rank(comm, ins)):
                reduce(comm.reduce_scatter, torch.cat([x.detach().view(-1) for x in ins]), outs[0])
                return
            for root, tensor in enumerate(ins):
                reduce(comm.reduce, tensor, outs[0] if root == comm.rank else tensor, root=root)

        return self.collective(body, outs, ins[0], opts)

    def alltoall(self, outs: Tensors, ins: Tensors, opts: Any = None) -> Work:
        def body(comm: Comm, outs: Tensors, ins: Tensors) -> None:
            send_recv(comm, by_rank(comm, ins), by_rank(comm, outs))

        return self.collective(body, outs, ins, opts)

    def all_to_all_single(
        self,
        out: Tensor,
        tensor: Tensor,
        out_sizes: list[int],
        in_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        def body(comm: Comm, outs: Tensors, ins: Tensors) -> None:
            def parts(whole: Tensor, sizes: list[int]) -> Pairs:
                return by_rank(comm, whole.split(sizes or [len(whole) // comm.size] * comm.size))

            if out_sizes or in_sizes:
                send_recv(comm, parts(ins[0], in_sizes), parts(outs[0], out_sizes))
            else:
                comm.all_to_all(ins[0], outs[0])

        return self.collective(body, [out], [tensor], opts)

    def gather(self, outs: list[Tensors], ins: Tensors, opts: Any) -> Work:
        root = opts.rootRank

        def body(comm: Comm, outs: Tensors, ins: Tensors) -> None:
            send_recv(comm, [(ins[0], root)], by_rank(comm, outs) if root == comm.rank else [])

        return self.collective(body, outs[0] if outs else [], ins, opts)

    def gather_single(self, out: Tensor, tensor: Tensor, opts: Any) -> Work:
        comm = self.host.comm
        parts = list(out.view(comm.size, -1)) if opts.rootRank == comm.rank else []
        return self.gather([parts], [tensor], opts)

    def scatter(self, outs: Tensors, ins: list[Tensors], opts: Any) -> Work:
        root = opts.rootRank

        def body(comm: Comm, outs: Tensors, ins: Tensors) -> None:
            send_recv(comm, by_rank(comm, ins) if root == comm.rank else [], [(outs[0], root)])

        return self.collective(body, outs, ins[0] if ins else [], opts)

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        if device is not None and device.type == "cuda":
            self.gpu_queue(device.index)

    def queues(self) -> list[Queue]:
        return [*self.gpus.values(), self.host]

    def shutdown(self) -> None:
        self.flush()
        for queue in self.queues():
            queue.close()

    def abort(self) -> None:
        if batch := self.batch:
            batch.sends, batch.recvs = [], []
            batch.error = AbortedError("the group was aborted")
            self.batch = None
        for queue in self.queues():
            queue.abort()

    def _get_sequence_number_for_group(self) -> int:
        """With TORCH_DISTRIBUTED_DEBUG=DETAIL, PyTorch compares the ranks' numbers."""
        return self.collectives

    def getBackendName(self) -> str:
        return "gdactl"


class GroupBackend(Calls, Backend):
    """For PyTorch 2.14 and later, which puts it in a ProcessGroup as it does its own backends."""

    supports_coalescing = True

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        Backend.__init__(self, rank, size)
        Calls.__init__(self, store, rank, size, timeout)


class Group(Calls, dist.ProcessGroup):
    """For older versions, in which Python can only replace the whole group. It is its own backend,
    and its callers pass neither PyTorch's bindings nor its dispatcher."""

    supports_coalescing = False  # so that `transfer` sees each batch, in every version
    supports_splitting = True  # only so that PyTorch passes device_id on
    _device_types = [torch.device("cpu"), *[torch.device("cuda")] * torch.backends.cuda.is_built()]

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        Calls.__init__(self, store, rank, size, timeout)
        self.names = {"name": "", "desc": ""}

    def collective(self, body: Body, outs: Tensors, ins: Tensors, opts: Any) -> Work:
        return super().collective(body, awaited(outs), awaited(ins), opts)

    def transfer(self, tensor: Tensor, peer: int, tag: int, receive: bool) -> Work:
        """batch_isend_irecv tells only PyTorch's own class where a batch ends, so this looks."""
        (tensor,), frame = awaited([tensor]), sys._getframe(2).f_back
        if frame is None or frame.f_code is not dist.batch_isend_irecv.__code__:
            return super().transfer(tensor, peer, tag, receive)
        if not self.coalescing:
            self.start_coalescing()
            self.left = len(frame.f_locals["p2p_op_list"])
        try:
            work = super().transfer(tensor, peer, tag, receive)
        except BaseException:
            self.batch, self.coalescing = None, False
            raise
        self.left -= 1
        return work if self.left else self.end_coalescing()

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None, op: Any = None) -> Work:
        given = op if opts is None else opts
        if given is not None and type(given) is not dist.AllreduceOptions:
            opts = dist.AllreduceOptions()
            opts.reduceOp = given
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        work = super().allreduce(tensors, opts)
        # DDP's join passes this work to C++, which could neither keep it nor ask for its result.
        if tensors[0].numel() == 1 and is_called_by("notify_join_context"):
            return _create_work_from_future(work.get_future())
        return work

    def _get_backend(self, device: torch.device) -> Group:
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self.end_coalescing()

    def get_group_store(self) -> dist.Store:
        return self.ids

    def setGroupName(self, name: str) -> None:
        self.names["name"] = name

    def getGroupName(self) -> str:
        return self.names["name"]

    def setGroupDesc(self, desc: str) -> None:
        self.names["desc"] = desc

    def getGroupDesc(self) -> str:
        return self.names["desc"]

    _allgather_base = Calls.all_gather_single
    allgather_into_tensor_coalesced = Calls.all_gather_single_coalesced
    _reduce_scatter_base = Calls.reduce_scatter_single
    reduce_scatter_tensor_coalesced = Calls.reduce_scatter_single_coalesced
    alltoall_base = Calls.all_to_all_single


def is_called_by(name: str) -> bool:
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 8)
    return any(frame.f_code.co_name == name for frame, _ in frames)


def awaited(tensors: Tensors) -> Tensors:
    """Unwraps the results of functional collectives, as the dispatcher would."""
    return [x.trigger_wait() if hasattr(x, "trigger_wait") else x for x in tensors]


def create_group(given: Any, options: Any = None) -> Calls:
    arguments = given.store, given.group_rank, given.group_size, given.timeout
    if not HAS_PYTHON_BACKENDS:
        return Group(*arguments)
    backend = GroupBackend(*arguments)
    backend.eager_connect_single_device(given.process_group.bound_device_id)
    return backend


def hide_from_dynamo(*classes: type) -> None:
    """After a graph break, torch.compile would compile these methods and all that they call.
    torch.compiler.disable does the same, but takes seconds to import and slows each call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for each in classes:
        for method in filter(inspect.isfunction, vars(each).values()):
            frames.set_code_exec_strategy(method.__code__, skip)
            vars(method)["_torchdynamo_disable"] = True


hide_from_dynamo(Calls, Group, Work, *Work.__subclasses__())
register()
