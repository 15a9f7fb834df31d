"""Dispatch, combine and the fused norm on PyTorch's tensors, with autograd. See docs/experts.md."""

from __future__ import annotations

import ctypes
from ctypes import c_bool, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor

from ._arrays import NUMBERS, view
from ._comm import Comm, in_range
from ._errors import InvalidError
from ._library import declare, fields, lib

Layout = Literal["expert", "packed", "rank"]
LAYOUTS = "expert", "packed", "rank"
SEND_PHASE, SCALES_ROUNDED, SCALES_TRANSPOSED, SCALES_UE8M0 = 1, 2, 4, 8
GROUP = 128  # values that share a scale
FP8 = torch.float8_e4m3fn


class ExpertsOptions(ctypes.Structure):
    _fields_ = fields(
        (c_size_t, "struct_size"),
        (c_uint, "experts top_k hidden max_tokens layout alignment blocks"),
        (c_bool, "forwards zero_copy"),
        (c_uint64, "mask_timeout"),
    )


class DispatchArgs(ctypes.Structure):
    _fields_ = fields(
        (c_size_t, "struct_size tokens"),
        (c_void_p, "send send_scales ids weights recv"),
        (c_size_t, "capacity"),
        (c_void_p, "recv_scales handle counts sources recv_ids recv_weights"),
        (c_uint, "flags"),
    )


class CombineArgs(ctypes.Structure):
    _fields_ = fields(
        (c_size_t, "struct_size tokens"),
        (c_void_p, "handle send"),
        (c_size_t, "rows"),
        (c_void_p, "weights bias second_bias recv send_weights recv_weights"),
        (c_uint, "flags"),
    )


class NormArgs(ctypes.Structure):
    _fields_ = fields(
        (c_size_t, "struct_size tokens"),
        (c_int, "type"),
        (c_void_p, "send residual gamma"),
        (c_float, "epsilon gamma_bias"),
        (c_void_p, "recv_residual recv scale recv_scales"),
    )


declare(c_int, "experts_create dispatch combine all_reduce_norm experts_get_mask", *[c_void_p] * 3)
declare(c_int, "experts_destroy norm_destroy", c_void_p)
declare(c_int, "experts_receive", c_void_p, c_void_p)
declare(c_int, "experts_set_mask experts_clear_mask", c_void_p, c_int, c_void_p)
declare(c_int, "norm_create", c_void_p, c_uint, c_uint, c_void_p)
declare(c_size_t, "experts_handle_bytes", c_void_p)
declare(c_void_p, "experts_buffer", c_void_p, c_void_p)


def require(name: str, tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> None:
    if tensor is not None and (tensor.dtype != dtype or tensor.shape != shape):
        found = f"{list(tensor.shape)} of {tensor.dtype}"
        raise InvalidError(f"{name} is {found}, and must be {list(shape)} of {dtype}")


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


class Resource:
    """A C object that its communicator frees, unless close does so first."""

    def __init__(self, comm: Comm) -> None:
        comm._isolate_copies()
        self.comm, self._handle = comm, c_void_p()
        self.device = torch.device("cpu") if comm.gpu is None else torch.device("cuda", comm.gpu)

    def _open(self) -> c_void_p:
        self.comm._open()
        if not self._handle:
            raise InvalidError(f"the {type(self).__name__} is closed")
        return self._handle

    def _empty(self, dtype: torch.dtype, *shape: int, zeroed: bool = False) -> Tensor:
        return (torch.zeros if zeroed else torch.empty)(shape, dtype=dtype, device=self.device)

    def _launch(self, call: Any, args: ctypes.Structure, **tensors: Tensor | None) -> None:
        views = {
            name: view(t, self.comm._gpu, True) for name, t in tensors.items() if t is not None
        }
        for name, found in views.items():
            setattr(args, name, found.address)
        args.struct_size = ctypes.sizeof(args)
        self.comm._wait(call, ctypes.byref(args), self._open(), self.comm._stream(*views.values()))

    def _destroy(self, call: Any) -> None:
        if self._handle and self.comm._handle is not None:
            self.comm.synchronize()
            handle, self._handle = self._handle, c_void_p()
            self.comm._wait(call, handle)


@dataclass
class Handle:
    """What a combine, or a backward pass, needs from a dispatch."""

    routing: Tensor
    ids: Tensor
    capacity: int


@dataclass
class Dispatched:
    """The outputs of gda_dispatch. Those that the call does not make are None."""

    rows: Tensor
    scales: Tensor | None
    counts: Tensor
    sources: Tensor
    ids: Tensor | None
    weights: Tensor | None
    handle: Handle


class Experts(Resource):
    """Dispatch and combine for layers of one shape, as gda_experts. Making one is collective."""

    def __init__(
        self,
        comm: Comm,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        layout: Layout = "expert",
        alignment: int = 1,
        blocks: int = 0,
        forwards: bool = False,
        zero_copy: bool = False,
        mask_timeout: float | None = None,
    ) -> None:
        super().__init__(comm)
        if layout not in LAYOUTS:
            raise InvalidError(f"layout is {layout!r}, and must be one of {', '.join(LAYOUTS)}")
        if mask_timeout is not None and not 1e-9 <= mask_timeout < 1e9:
            raise InvalidError(f"mask_timeout is {mask_timeout}, and must be a number of seconds")
        self.top_k, self.hidden, self.max_tokens, self.layout = top_k, hidden, max_tokens, layout
        self.local_experts = -(-in_range("experts", experts) // comm.size)
        options = ExpertsOptions(
            ctypes.sizeof(ExpertsOptions),
            experts,
            in_range("top_k", top_k),
            in_range("hidden", hidden),
            in_range("max_tokens", max_tokens),
            LAYOUTS.index(layout),
            in_range("alignment", alignment),
            in_range("blocks", blocks),
            forwards,
            zero_copy,
            round((mask_timeout or 0) * 1e9),
        )
        pointers = ctypes.byref(options), ctypes.byref(self._handle)
        comm._wait(lib.gda_experts_create, comm._open(), *pointers)
        self._handle_bytes: int = lib.gda_experts_handle_bytes(self._handle)
        self._pending: list[Tensor] = []  # what the call in flight still uses
        self.capacity = comm.size * max_tokens  # that any routing fits
        if layout == "packed":
            self.capacity *= min(top_k, self.local_experts)
            self.capacity += self.local_experts * (max(alignment, 1) - 1)

    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor | None = None, **options: Any
    ) -> Dispatched:
        """Sends tokens to their experts. `options` are those of dispatch_values.

        With gradients, it takes only `capacity`, and the rows that no token fills are zero.
        """
        if not needs_gradient(x, weights):
            return self.dispatch_values(x, ids, weights, **options)
        if set(options) - {"capacity"}:
            raise InvalidError("with gradients, dispatch takes no option but capacity")
        made = self.dispatch_values(x, ids, weights, zeroed=True, **options)
        made.rows, made.weights = DispatchGradient.apply(x, weights, self, made)
        return made

    def dispatch_values(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None = None,
        *,
        capacity: int | None = None,
        scales: Tensor | None = None,
        fp8: bool = False,
        round_scales: bool = False,
        transpose_scales: bool = False,
        ue8m0: bool = False,
        zeroed: bool = False,
        out: Tensor | None = None,
        send_only: bool = False,
    ) -> Dispatched:
        """gda_dispatch, without autograd. With `scales`, x is fp8; with `fp8`, it becomes so.

        `out` gets the rows. Peers write them there directly if it is in a window.
        """
        tokens, groups = len(x), self.hidden // GROUP
        require("x", x, torch.bfloat16 if scales is None else FP8, tokens, self.hidden)
        require("scales", scales, torch.float32, tokens, groups)
        require("ids", ids, torch.int64, tokens, self.top_k)
        require("weights", weights, torch.float32, tokens, self.top_k)
        wanted = self.capacity if capacity is None else in_range("capacity", capacity)
        room = max(wanted, 1)  # since an empty tensor has no address
        parts = (self.local_experts,) if self.layout == "expert" else ()
        by_rank, fp8 = self.layout == "rank", fp8 or scales is not None

        def output(dtype: torch.dtype, *shape: int) -> Tensor:
            return self._empty(dtype, *parts, *shape, zeroed=zeroed)

        row_type = FP8 if fp8 else torch.bfloat16
        require("out", out, row_type, *parts, room, self.hidden)
        if out is not None and zeroed:
            out.view(torch.uint8).zero_()
        stored, transposed = None, transpose_scales or ue8m0
        if fp8 and transposed:
            stored = output(
                torch.int32 if ue8m0 else torch.float32, groups // (1 + 3 * ue8m0), room
            )
        elif fp8:
            stored = output(torch.float32, room, groups)
        choices = (self.top_k,) if by_rank else ()
        made = Dispatched(
            output(row_type, room, self.hidden) if out is None else out,
            stored.mT if stored is not None and transposed else stored,
            self._empty(torch.int32, self.comm.size if by_rank else self.local_experts),
            output(torch.int32, room),
            output(torch.int64, room, self.top_k) if by_rank else None,
            None if weights is None else output(torch.float32, room, *choices),
            Handle(self._empty(torch.uint8, self._handle_bytes), ids, room),
        )
        flags = SCALES_ROUNDED * round_scales | SCALES_TRANSPOSED * transpose_scales
        self._start(
            lib.gda_dispatch,
            DispatchArgs(tokens=tokens, capacity=room, flags=flags | SCALES_UE8M0 * ue8m0),
            send_only,
            send=x.contiguous(),
            send_scales=None if scales is None else scales.contiguous(),
            ids=ids.contiguous(),
            weights=None if weights is None else weights.contiguous(),
            recv=made.rows,
            recv_scales=stored,
            handle=made.handle.routing,
            counts=made.counts,
            sources=made.sources,
            recv_ids=made.ids,
            recv_weights=made.weights,
        )
        return made

    def combine(
        self, rows: Tensor, handle: Handle, weights: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Returns rows to their tokens and sums them. With gradients, it takes no options."""
        if not needs_gradient(rows, weights):
            return self.combine_values(rows, handle, weights, **options)[0]
        if options:
            raise InvalidError("with gradients, combine takes no options")
        result: Tensor = CombineGradient.apply(rows, weights, self, handle)
        return result

    def combine_values(
        self,
        rows: Tensor,
        handle: Handle,
        weights: Tensor | None = None,
        *,
        row_weights: Tensor | None = None,
        biases: tuple[Tensor, ...] = (),
        out: Tensor | None = None,
        send_only: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """gda_combine, without autograd. Also returns what `row_weights` are summed into."""
        tokens, leading = len(handle.ids), rows.shape[:-1]
        if self.layout == "expert":
            leading = torch.Size((self.local_experts, handle.capacity))
        choices = (self.top_k,) if self.layout == "rank" else ()
        out = self._empty(torch.bfloat16, tokens, self.hidden) if out is None else out
        require("rows", rows, torch.bfloat16, *leading, self.hidden)
        require("handle", handle.routing, torch.uint8, self._handle_bytes)
        require("weights", weights, torch.float32, tokens, self.top_k)
        require("row_weights", row_weights, torch.float32, *leading, *choices)
        require("out", out, torch.bfloat16, tokens, self.hidden)
        for bias in biases:
            require("a bias", bias, torch.bfloat16, tokens, self.hidden)
        if len(biases) > 2:
            raise InvalidError("a combine takes at most two biases")
        returned = None if row_weights is None else self._empty(torch.float32, tokens, self.top_k)
        self._start(
            lib.gda_combine,
            CombineArgs(tokens=tokens, rows=leading.numel()),
            send_only,
            handle=handle.routing,
            send=rows.contiguous(),
            weights=None if weights is None else weights.contiguous(),
            recv=out,
            send_weights=None if row_weights is None else row_weights.contiguous(),
            recv_weights=returned,
            **dict(zip(("bias", "second_bias"), biases, strict=False)),
        )
        return out, returned

    @property
    def pending(self) -> bool:
        """Whether a call with `send_only` still needs its receive."""
        return bool(self._pending)

    def receive(self) -> None:
        stream = self.comm._stream(*(view(each, self.comm._gpu, True) for each in self._pending))
        self.comm._wait(lib.gda_experts_receive, self._open(), stream)
        self._pending = []

    def buffer(self) -> Tensor:
        """The rows of gda_experts_buffer. They must not be used once this has been closed."""
        rows = c_size_t()
        address = lib.gda_experts_buffer(self._open(), ctypes.byref(rows))
        if not address:
            raise InvalidError("there is no buffer without zero_copy")
        size = 2 * rows.value * self.hidden
        if self.comm.gpu is None:
            raw = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
        else:
            array = {"version": 2, "shape": (size,), "typestr": "|u1", "data": (address, False)}
            raw = torch.as_tensor(
                SimpleNamespace(__cuda_array_interface__=array), device=self.device
            )
        parts = (self.local_experts,) if self.layout == "expert" else ()
        return raw.view(torch.bfloat16).view(*parts, -1, self.hidden)

    def get_mask(self) -> Tensor:
        """A 1 for each rank that is masked, and a 0 for each other."""
        mask = self._empty(torch.int32, self.comm.size)
        self.comm._wait(
            lib.gda_experts_get_mask, self._open(), mask.data_ptr(), self.comm._stream()
        )
        return mask

    def set_mask(self, rank: int) -> None:
        rank = self.comm._peer("rank", rank)
        self.comm._wait(lib.gda_experts_set_mask, self._open(), rank, self.comm._stream())

    def clear_mask(self, rank: int | None = None) -> None:
        """Unmasks one rank, or all. Every live rank calls it."""
        number = -1 if rank is None else self.comm._peer("rank", rank)
        self.comm._wait(lib.gda_experts_clear_mask, self._open(), number, self.comm._stream())

    def close(self) -> None:
        """Collective. Closing the communicator does it too, also after a rank has died."""
        self._destroy(lib.gda_experts_destroy)

    def _start(self, call: Any, args: Any, send_only: bool, **tensors: Tensor | None) -> None:
        args.flags |= SEND_PHASE * send_only
        self._launch(call, args, **tensors)
        if send_only:
            self._pending = [each for each in tensors.values() if each is not None]


class DispatchGradient(torch.autograd.Function):
    """Ties the outputs of a dispatch that has been made to its inputs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Any, experts: Experts, made: Dispatched) -> Any:
        ctx.experts, ctx.handle, ctx.local_ids = experts, made.handle, made.ids
        return made.rows, made.weights

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, rows: Tensor, weights: Tensor | None) -> Any:
        if weights is not None and ctx.local_ids is not None:
            weights = weights.masked_fill(ctx.local_ids < 0, 0)
        return *ctx.experts.combine_values(rows, ctx.handle, row_weights=weights), None, None


class CombineGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Any, experts: Experts, handle: Handle) -> Tensor:
        ctx.experts, ctx.handle, ctx.rows = experts, handle, len(rows)
        # The ids are saved so that PyTorch notices a change to them.
        ctx.save_for_backward(None if weights is None else rows, weights, handle.ids)
        return experts.combine_values(rows, handle, weights)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        experts, handle, (rows, weights, ids) = ctx.experts, ctx.handle, ctx.saved_tensors
        room = handle.capacity if experts.layout == "expert" else ctx.rows
        back = experts.dispatch_values(gradient, ids, weights, capacity=room, zeroed=True)
        spread = back.rows[: ctx.rows]
        if weights is None:
            return spread, None, None, None
        products = (spread.float() * rows.float()).sum(-1)
        returned = experts.combine_values(spread, handle, row_weights=products)[1]
        return (spread * back.weights[: ctx.rows, ..., None]).bfloat16(), returned, None, None


class Norm(Resource):
    """All-reduce, residual and RMSNorm in one kernel, as gda_norm. Making one is collective."""

    def __init__(self, comm: Comm, *, hidden: int, max_tokens: int) -> None:
        super().__init__(comm)
        self.hidden = hidden
        shape = in_range("hidden", hidden), in_range("max_tokens", max_tokens)
        comm._wait(lib.gda_norm_create, comm._open(), *shape, ctypes.byref(self._handle))

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None,
        gamma: Tensor,
        epsilon: float = 1e-6,
        *,
        gamma_bias: float = 0,
        scale: Tensor | None = None,
        group_scales: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the norm, the new residual, and the scales that `group_scales` asks for.

        With either those or one `scale`, the norm is fp8. There is no backward pass.
        """
        if x.dtype not in (torch.bfloat16, torch.float16) or needs_gradient(x, residual, gamma):
            raise InvalidError("the fused norm takes bfloat16 or float16, and no gradients")
        leading = x.shape[:-1]
        require("x", x, x.dtype, *leading, self.hidden)
        require("residual", residual, x.dtype, *x.shape)
        require("gamma", gamma, x.dtype, self.hidden)
        require("scale", None if scale is None else scale.flatten(), torch.float32, 1)
        normed = self._empty(FP8 if group_scales or scale is not None else x.dtype, *x.shape)
        summed = self._empty(x.dtype, *x.shape)
        scales = (
            self._empty(torch.float32, *leading, self.hidden // GROUP) if group_scales else None
        )
        kind = NUMBERS[str(x.dtype).removeprefix("torch.")]
        self._launch(
            lib.gda_all_reduce_norm,
            NormArgs(tokens=leading.numel(), type=kind, epsilon=epsilon, gamma_bias=gamma_bias),
            send=x,
            residual=residual,
            gamma=gamma,
            recv_residual=summed,
            recv=normed,
            scale=scale,
            recv_scales=scales,
        )
        return normed, summed, scales

    def close(self) -> None:
        """Collective. Closing the communicator does it too."""
        self._destroy(lib.gda_norm_destroy)
