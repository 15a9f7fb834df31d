"""What the stand-ins for DeepEP's two buffers share: events, a communicator and counting."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from ._comm import Comm, create_job_id, join
from .experts import Dispatched, Experts, Handle, needs_gradient

Rows: TypeAlias = Tensor | tuple[Tensor, Tensor]  # the second is fp8, with its scales


class EventHandle:
    """What the current stream holds when this is made."""

    def __init__(self) -> None:
        self._event = None
        if torch.cuda.is_initialized():
            self._event = torch.cuda.current_stream().record_event()

    def current_stream_wait(self) -> None:
        if self._event:
            self._event.wait()


class EventOverlap:
    """As a context, it makes the current stream wait at the end of the block."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event:
            self.event.current_stream_wait()

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        return self

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *error: object) -> None:
        self.current_stream_wait()


def round_up(value: Any, multiple: int) -> Any:
    return (value + multiple - 1) // multiple * multiple


def count_ids(ids: Tensor, end: int) -> Tensor:
    """How many rows of `ids` have each number below `end`, without waiting for the GPU."""
    return has_ids(ids, end).sum(0, dtype=torch.int32)


def has_ids(ids: Tensor, end: int) -> Tensor:
    """Ids out of range are left for the dispatch to report."""
    found = torch.zeros(len(ids), end + 2, dtype=torch.bool, device=ids.device)
    return found.scatter_(1, ids.clamp(-1, end) + 1, True)[:, 1:-1]


def cut(tensor: Tensor | None, rows: int) -> Any:
    return None if tensor is None else tensor[:rows]


def rows_of(made: Dispatched, rows: int) -> Rows:
    return made.rows[:rows] if made.scales is None else (made.rows[:rows], made.scales[:rows])


class Base:
    """A communicator of the group's ranks, and an Experts for each shape, made on first use."""

    def __init__(self, group: Any, timeout: float | None = None) -> None:
        self.group, self._owns_comm = group, not isinstance(group, Comm)
        self.comm: Comm = self._join(group, timeout) if self._owns_comm else group
        self._made: dict[tuple[Any, ...], Experts] = {}
        self._stream = None if self.comm.gpu is None else torch.cuda.Stream(self.comm.gpu)

    @staticmethod
    def _join(group: Any, timeout: float | None) -> Comm:
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        ids: list[Any] = [None] * size
        dist.all_gather_object(ids, None if rank else create_job_id(), group)
        gpu = torch.cuda.current_device() if torch.cuda.is_available() else None
        memory: Any = "host" if gpu is None else "gpu"
        place = {"rank": rank, "size": size, "job_id": ids[0], "gpu": gpu}
        return join(memory=memory, timeout=timeout, independent=True, **place)

    @staticmethod
    def capture() -> Any:
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> Any:
        return self._stream

    def destroy(self) -> None:
        if self._owns_comm:
            self.comm.close()
        for experts in self._made.values():
            experts.close()

    def _experts(self, copy: int = 0, blocks: int = 0, **shape: Any) -> Experts:
        key = copy, *sorted(shape.items())
        if key not in self._made:
            self._made[key] = Experts(self.comm, blocks=blocks, **shape)
        return self._made[key]

    @contextlib.contextmanager
    def _ordered(self, previous: Any, apart: bool, *inputs: Any) -> Iterator[EventOverlap]:
        """Runs a block after `previous`. If `apart`, that is on this object's own stream, and the
        block must leave its outputs in the event's `extra_tensors`."""
        done = EventOverlap(extra_tensors=())
        if not (apart and self._stream):
            if previous is not None:
                previous.current_stream_wait()
            yield done
            return
        current = torch.cuda.current_stream()
        # A caller's EventOverlap may be empty.
        before = getattr(previous, "event", previous) or EventHandle()
        with torch.cuda.stream(self._stream):
            before.current_stream_wait()
            yield done
            done.event = EventHandle()
        for tensors, stream in (inputs, self._stream), (done.extra_tensors, current):
            for each in tensors:
                if isinstance(each, Tensor):
                    each.record_stream(stream)
        done.extra_tensors = ()

    def _share_counts(self, tokens: int, for_ranks: Tensor, for_experts: Tensor) -> Counts:
        """Waits for the GPU."""
        size, rank = self.comm.size, self.comm.rank
        own = torch.cat((for_ranks.new_full((1,), tokens), for_ranks, for_experts))
        everyone = own.new_empty(size, len(own))
        self.comm.all_gather(own, everyone)
        everyone = everyone.cpu()
        self.comm.synchronize()
        local = -(-len(for_experts) // size)
        experts = everyone[:, 1 + size :].sum(0)[rank * local : (rank + 1) * local].tolist()
        prefix = everyone[:, 1 : 1 + size].cumsum(0)
        experts += [0] * (local - len(experts))
        return Counts(int(everyone[:, 0].max()), prefix, int(prefix[-1, rank]), experts)

    def _combine(
        self, x: Tensor, handle: Routed, weights: Any, bias: Any, previous: Any, apart: bool
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        biases = () if bias is None else bias if isinstance(bias, tuple) else (bias,)
        with self._ordered(previous, apart, x, weights, *biases) as done:
            if needs_gradient(x, *biases) and weights is None:
                result: Any = sum(biases, handle.experts.combine(x, handle.handle)), None
            else:
                result = handle.experts.combine_values(
                    x, handle.handle, row_weights=weights, biases=biases
                )
            done.extra_tensors = result
        return result[0], result[1], done


@dataclass
class Counts:
    most_tokens: int  # that any rank sends
    prefix: Tensor  # [s, r] has the rows that rank r gets from ranks up to s
    rows: int
    for_experts: list[int]


@dataclass
class Routed:
    experts: Experts
    handle: Handle
    rows: int


def dispatch_rows(experts: Experts, x: Rows, ids: Tensor, weights: Any, **options: Any) -> Any:
    """Options that are off are left out, since a call with gradients takes none."""
    options = {name: value for name, value in options.items() if value is not False}
    if isinstance(x, tuple):
        return experts.dispatch_values(x[0], ids, weights, scales=x[1], **options)
    return experts.dispatch(x, ids, weights, **options)
