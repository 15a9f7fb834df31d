"""Classes with the interfaces of DeepEP's Buffer and ElasticBuffer. See docs/experts.md.

Options that tune DeepEP's own queues and buffers are taken, and have no effect.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from ._comm import Comm, create_job_id, join
from ._errors import InvalidError
from .experts import Dispatched, Experts, Handle, Layout, needs_gradient

topk_idx_t = torch.int64
Rows: TypeAlias = Tensor | tuple[Tensor, Tensor]  # the second is fp8, with its scales
LEAST_TOKENS = 1024  # that a Buffer makes room for, where it is not told


def install() -> None:
    """Makes `import deep_ep` give this module."""
    sys.modules["deep_ep"] = sys.modules["deep_ep.utils"] = sys.modules[__name__]


class Config:
    def __init__(self, num_sms: int = 20, *chunks: int, **named_chunks: int) -> None:
        self.num_sms = num_sms

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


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


@dataclass
class LowLatencyHandle:
    """Also DeepEP's tuple, whose first two entries are worked out only if they are read."""

    sources: Tensor
    counts: Tensor
    handle: Handle
    pair: list[Experts]
    num_experts: int

    def __getitem__(self, index: int) -> Any:
        experts = self.pair[0]
        if index == 0:
            return self.sources % experts.max_tokens
        if index == 1:
            filled = torch.arange(experts.capacity, device=experts.device) < self.counts[:, None]
            ranks = torch.where(filled, self.sources // experts.max_tokens, -1)
            counts = torch.stack([(ranks == r).sum(1) for r in range(experts.comm.size)], 1)
            return (counts.cumsum(1) - counts) << 32 | counts
        return (experts.max_tokens, experts.hidden, self.num_experts)[index - 2]


class Buffer(Base):
    """`group` is a process group, or a gdactl.Comm. `mask_timeout` is for `enable_shrink`."""

    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        mask_timeout: float = 10,
    ) -> None:
        super().__init__(group)
        self.rank, self.group_size = self.comm.rank, self.comm.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.enable_shrink = low_latency_mode, enable_shrink
        self._mask_timeout = mask_timeout if enable_shrink else None
        self._max_tokens, self._zero_copies = LEAST_TOKENS, 0
        self._masked: set[int] = set()  # on request

    @staticmethod
    def is_sm90_compiled() -> bool:
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return 4 * num_max_dispatch_tokens_per_rank * hidden * num_experts

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Any = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        with self._ordered(previous_event, async_finish, topk_idx) as done:
            in_rank = has_ids(topk_idx // -(-num_experts // self.group_size), self.group_size)
            for_ranks = in_rank.sum(0, dtype=torch.int32)
            for_experts = count_ids(topk_idx, num_experts)
            done.extra_tensors = for_ranks, for_experts, in_rank
        return for_ranks, None, for_experts, in_rank, done

    def dispatch(
        self,
        x: Rows,
        handle: Any = None,
        num_tokens_per_rank: Any = None,
        num_tokens_per_rdma_rank: Any = None,
        is_token_in_rank: Any = None,
        num_tokens_per_expert: Any = None,
        topk_idx: Any = None,
        topk_weights: Any = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Any = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Any, EventOverlap]:
        parts = x if isinstance(x, tuple) else (x,)
        layout = num_tokens_per_rank, is_token_in_rank, num_tokens_per_expert
        if handle is None and any(each is None for each in layout):
            raise InvalidError("dispatch needs a handle, or the results of get_dispatch_layout")
        inputs = *parts, *layout, topk_idx, topk_weights
        with self._ordered(previous_event, async_finish, *inputs) as done:
            if handle is not None:
                known = handle[1]
                made = dispatch_rows(known.experts, x, known.handle.ids, None, capacity=known.rows)
                done.extra_tensors = made.rows, made.scales
                return rows_of(made, known.rows), None, None, None, None, done
            ids, number = topk_idx, len(num_tokens_per_expert)
            if ids is None:
                ranks = torch.arange(self.group_size, device=is_token_in_rank.device)
                ids = torch.where(is_token_in_rank, ranks * -(-number // self.group_size), -1)
            counts = Counts(-(-num_worst_tokens // self.group_size), ids[:0], num_worst_tokens, [])
            if not num_worst_tokens:
                counts = self._share_counts(len(ids), num_tokens_per_rank, num_tokens_per_expert)
            while self._max_tokens < counts.most_tokens:
                self._max_tokens *= 2
            experts = self._experts(
                blocks=0 if self.comm.gpu is None else (config or self).num_sms,
                experts=number,
                top_k=ids.shape[1],
                hidden=parts[0].shape[1],
                max_tokens=self._max_tokens,
                layout="rank",
                forwards=True,
            )
            made = dispatch_rows(experts, x, ids.clone(), topk_weights, capacity=counts.rows)
            done.extra_tensors = made.rows, made.scales, made.ids, made.weights
        return (
            rows_of(made, counts.rows),
            None if topk_idx is None else cut(made.ids, counts.rows),
            cut(made.weights, counts.rows),
            [round_up(count, expert_alignment) for count in counts.for_experts],
            (counts.prefix, Routed(experts, made.handle, counts.rows)),
            done,
        )

    def combine(
        self,
        x: Tensor,
        handle: Any,
        topk_weights: Tensor | None = None,
        bias: Any = None,
        config: Config | None = None,
        previous_event: Any = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        return self._combine(x, handle[1], topk_weights, bias, previous_event, async_finish)

    def _low_latency(self) -> list[Experts]:
        return [each for each in self._made.values() if each.layout == "expert"]

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Rows, Tensor, LowLatencyHandle, EventOverlap, Callable[[], None] | None]:
        known = len(self._made)
        shape = {"experts": num_experts, "top_k": topk_idx.shape[-1], "hidden": x.shape[-1]}
        shape |= {"max_tokens": num_max_dispatch_tokens_per_rank, "zero_copy": True}
        pair = [self._experts(copy, mask_timeout=self._mask_timeout, **shape) for copy in (0, 1)]
        for rank in self._masked if len(self._made) > known else ():
            self.low_latency_update_mask_buffer(rank, True)
        experts, statistics = pair[pair[0].pending], cumulative_local_expert_recv_stats

        def finish() -> None:
            if return_recv_hook:
                experts.receive()
            if statistics is not None:
                statistics.add_(made.counts)

        with self._ordered(None, async_finish and not return_recv_hook, x, topk_idx) as done:
            scaling = {"round_scales": round_scale, "ue8m0": use_ue8m0, "transpose_scales": True}
            options = {"fp8": True, **scaling} if use_fp8 else {}
            made = dispatch_rows(experts, x, topk_idx, None, send_only=return_recv_hook, **options)
            if not return_recv_hook:
                finish()
            done.extra_tensors = made.rows, made.scales, made.counts, made.handle.routing
        handle = LowLatencyHandle(made.sources, made.counts, made.handle, pair, num_experts)
        rows = (made.rows, made.scales) if use_fp8 else made.rows
        return rows, made.counts, handle, done, finish if return_recv_hook else None

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        return handle.pair[self._zero_copies % 2].buffer()

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: None = None,
    ) -> tuple[Tensor, EventOverlap, Callable[[], None] | None]:
        experts = handle.pair[self._zero_copies % 2 if zero_copy else handle.pair[0].pending]
        self._zero_copies += zero_copy
        options: dict[str, Any] = {"send_only": True} if return_recv_hook else {}
        options |= {} if out is None else {"out": out}
        with self._ordered(None, async_finish and not return_recv_hook, x, topk_idx) as done:
            rows = experts.buffer() if zero_copy else x
            result = experts.combine(rows, handle.handle, topk_weights, **options)
            done.extra_tensors = (result,)
        return result, done, experts.receive if return_recv_hook else None

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """There is nothing to clean. With a mask it is an empty dispatch, to find lost ranks."""
        for experts in self._low_latency()[:1] if self.enable_shrink else ():
            nothing = torch.empty(0, experts.hidden, dtype=torch.bfloat16, device=experts.device)
            ids = torch.empty(0, experts.top_k, dtype=topk_idx_t, device=experts.device)
            experts.dispatch_values(nothing, ids, capacity=0)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        for experts in self._low_latency():
            (experts.set_mask if mask else experts.clear_mask)(rank_to_mask)
        (self._masked.add if mask else self._masked.discard)(rank_to_mask)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        mask_status.zero_()
        for rank in self._masked:
            mask_status[rank].fill_(1)
        for experts in self._low_latency():
            mask_status.bitwise_or_(experts.get_mask())

    def low_latency_clean_mask_buffer(self) -> None:
        for experts in self._low_latency():
            experts.clear_mask()
        self._masked.clear()


@dataclass
class EPHandle(Routed):
    do_expand: bool
    num_experts: int
    expert_alignment: int
    topk_idx: Tensor
    num_recv_tokens_per_expert_list: list[int]
    num_unaligned_recv_tokens_per_expert: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    psum_num_recv_tokens_per_scaleup_rank: Tensor | None  # these two are None with do_expand
    recv_src_metadata: Tensor | None


class ElasticBuffer(Base):
    """`group` is a process group, or a gdactl.Comm. It is always deterministic."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        *,
        num_gpu_timeout_secs: float = 100,
        **tuning: Any,
    ) -> None:
        super().__init__(group, num_gpu_timeout_secs)
        self.rank_idx, self.num_ranks = self.comm.rank, self.comm.size
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_bytes, self.num_allocated_qps = num_bytes or 0, 1

    @staticmethod
    def get_buffer_size_hint(*shape: Any, **named_shape: Any) -> int:
        return 0

    def get_theoretical_num_sms(self, *shape: Any, **named_shape: Any) -> int:
        return 16

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return 1

    def get_logical_domain_size(self) -> tuple[int, int]:
        """Handles count by rank, as if all were in one host."""
        return 1, self.num_ranks

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False) -> None:
        self.comm.barrier()
        if with_cpu_sync:
            self.comm.synchronize()

    def _count_rows(self, ids: Tensor, number: int, alignment: int, expands: bool) -> Any:
        for_ranks = count_ids(ids // -(-number // self.num_ranks), self.num_ranks)
        counts = self._share_counts(len(ids), for_ranks, count_ids(ids, number))
        listed = [round_up(count, alignment) for count in counts.for_experts]
        return sum(listed) if expands else counts.rows, listed

    def dispatch(
        self,
        x: Rows,
        topk_idx: Any = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: Any = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Any = None,
        previous_event_before_epilogue: Any = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        parts, alignment = x if isinstance(x, tuple) else (x,), expert_alignment or 1
        if handle is None and (topk_idx is None or not num_experts):
            raise InvalidError("dispatch needs a handle, or topk_idx and num_experts")
        inputs = *parts, topk_idx, topk_weights
        with self._ordered(previous_event, async_with_compute_stream, *inputs) as done:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            listed: list[int] = []
            if handle:
                experts, ids, rows = handle.experts, handle.topk_idx, handle.rows
            else:
                ids = topk_idx.clone() if do_handle_copy else topk_idx
                layout: Layout = "packed" if do_expand else "rank"
                experts = self._experts(
                    blocks=0 if self.comm.gpu is None else num_sms,
                    experts=num_experts,
                    top_k=ids.shape[1],
                    hidden=parts[0].shape[1],
                    max_tokens=num_max_tokens_per_rank or self.num_max_tokens_per_rank,
                    layout=layout,
                    alignment=alignment if do_expand else 1,
                    forwards=True,
                )
                rows = round_up(experts.capacity, alignment if do_expand else 1)
                if do_cpu_sync is None or do_cpu_sync:
                    rows, listed = self._count_rows(ids, num_experts, alignment, do_expand)
            transposes = bool(use_tma_aligned_col_major_sf) and isinstance(x, tuple)
            made = dispatch_rows(
                experts,
                x,
                ids,
                topk_weights,
                capacity=round_up(rows, 4) if transposes else rows,
                transpose_scales=transposes,
                zeroed=bool(do_zero_padding) and not needs_gradient(parts[0], topk_weights),
            )
            if not handle:
                counts = (
                    count_ids(made.ids, experts.local_experts) if not do_expand else made.counts
                )
                padded = round_up(counts, alignment)
                ends = padded.cumsum(0, dtype=torch.int32) - (padded - counts if do_expand else 0)
                handle = EPHandle(
                    *(experts, made.handle, rows, do_expand, num_experts, alignment, ids, listed),
                    *(counts, ends),
                    None if do_expand else made.counts.cumsum(0, dtype=torch.int32),
                    None if do_expand else made.sources[:rows, None],
                )
            if cumulative_local_expert_recv_stats is not None:
                cumulative_local_expert_recv_stats += handle.num_unaligned_recv_tokens_per_expert
            done.extra_tensors = *vars(made).values(), *vars(handle).values()
        return rows_of(made, rows), cut(made.ids, rows), cut(made.weights, rows), handle, done

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Any = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Any = None,
        previous_event_before_epilogue: Any = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        if previous_event_before_epilogue is not None:
            previous_event_before_epilogue.current_stream_wait()
            previous_event = None  # so the call follows the current stream
        return self._combine(
            x, handle, topk_weights, bias, previous_event, async_with_compute_stream
        )
