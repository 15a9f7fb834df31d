"""The stand-in for DeepEP's Buffer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _deep_ep_base as base
from ._deep_ep_base import Counts, EventOverlap, Routed, Rows, cut, dispatch_rows, rows_of
from ._errors import InvalidError
from .experts import Experts, Handle

LEAST_TOKENS = 1024  # that a Buffer makes room for, where it is not told


class Config:
    def __init__(self, num_sms: int = 20, *chunks: int, **named_chunks: int) -> None:
        self.num_sms = num_sms

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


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


class Buffer(base.Base):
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
            in_rank = base.has_ids(topk_idx // -(-num_experts // self.group_size), self.group_size)
            for_ranks = in_rank.sum(0, dtype=torch.int32)
            for_experts = base.count_ids(topk_idx, num_experts)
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
            [base.round_up(count, expert_alignment) for count in counts.for_experts],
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
        first = self._zero_copies % 2 if zero_copy else 0
        rows = handle.pair[first].buffer() if zero_copy else x
        # If the buffer's own object has a call in flight, the other one copies from it.
        experts = handle.pair[first ^ handle.pair[first].pending]
        self._zero_copies += zero_copy
        options: dict[str, Any] = {"send_only": True} if return_recv_hook else {}
        options |= {} if out is None else {"out": out}
        with self._ordered(None, async_finish and not return_recv_hook, x, topk_idx) as done:
            result = experts.combine(rows, handle.handle, topk_weights, **options)
            done.extra_tensors = (result,)
        return result, done, experts.receive if return_recv_hook else None

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """There is nothing to clean. With a mask it is an empty dispatch, to find lost ranks."""
        for experts in self._low_latency()[:1] if self.enable_shrink else ():
            nothing = torch.empty(0, experts.hidden, dtype=torch.bfloat16, device=experts.device)
            ids = torch.empty(0, experts.top_k, dtype=torch.int64, device=experts.device)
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
