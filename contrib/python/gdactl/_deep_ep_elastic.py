"""The stand-in for DeepEP's ElasticBuffer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _deep_ep_base as base
from ._deep_ep_base import EventOverlap, Rows, count_ids, cut, dispatch_rows, round_up, rows_of
from ._errors import InvalidError
from .experts import Layout, needs_gradient


@dataclass
class EPHandle(base.Routed):
    do_expand: bool
    num_experts: int
    expert_alignment: int
    topk_idx: Tensor
    num_recv_tokens_per_expert_list: list[int]
    num_unaligned_recv_tokens_per_expert: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    psum_num_recv_tokens_per_scaleup_rank: Tensor | None  # these two are None with do_expand
    recv_src_metadata: Tensor | None


class ElasticBuffer(base.Base):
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
