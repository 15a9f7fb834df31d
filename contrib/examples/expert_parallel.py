"""Runs a mixture-of-experts layer of transformers with its experts spread over 4 ranks.

Each rank compares its outputs and gradients with those of the whole layer. Then the last rank is
killed, and the others go on serving. usage: python expert_parallel.py [cpu|cuda]
"""

import copy
import multiprocessing
import os
import signal
import sys
from multiprocessing.synchronize import Barrier
from typing import Any

import gdactl
import torch
from gdactl.experts import Experts
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

RANKS, EXPERTS, TOP_K, HIDDEN, TOKENS = 4, 16, 4, 256, 32
LOCAL = EXPERTS // RANKS


class ParallelExperts(torch.nn.Module):
    """Takes the place of a layer's experts, and keeps only this rank's."""

    def __init__(self, whole: torch.nn.Module, comm: gdactl.Comm) -> None:
        super().__init__()
        own = slice(comm.rank * LOCAL, (comm.rank + 1) * LOCAL)
        self.gate_up_proj = torch.nn.Parameter(whole.gate_up_proj[own].detach().clone())
        self.down_proj = torch.nn.Parameter(whole.down_proj[own].detach().clone())
        self.act_fn = whole.act_fn
        shape: Any = {"experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": TOKENS}
        self.exchange = Experts(comm, mask_timeout=60, **shape)

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        got = self.exchange.dispatch(x, ids)
        gate, up = (got.rows @ self.gate_up_proj.mT).chunk(2, dim=-1)
        results = (self.act_fn(gate) * up) @ self.down_proj.mT
        return self.exchange.combine(results, got.handle, weights.float())


def compare(rank: int, what: str, found: torch.Tensor, wanted: torch.Tensor) -> None:
    error = ((found.float() - wanted.float()).norm() / wanted.float().norm()).item()
    print(f"rank {rank}: {what}: relative error {error:.4f}\n", end="", flush=True)
    if not error < 0.01:  # bf16 has 8 bits, and the whole layer rounds after each expert
        raise SystemExit(f"rank {rank}: {what} are wrong")


def run(rank: int, job_id: bytes, memory: str, checked: Barrier) -> None:
    gpu = rank % torch.cuda.device_count() if memory == "gpu" else None
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=128,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
    )
    config._experts_implementation = "eager"
    whole = Qwen3MoeSparseMoeBlock(config).to(device, torch.bfloat16)
    for parameter in whole.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    inputs, slopes = torch.randn(2, RANKS, 1, TOKENS, HIDDEN).to(device, torch.bfloat16)
    place: Any = {"rank": rank, "size": RANKS, "job_id": job_id, "memory": memory, "gpu": gpu}

    with gdactl.join(independent=True, **place) as comm:
        layer = copy.deepcopy(whole)
        layer.experts = ParallelExperts(whole.experts, comm)
        x = inputs[rank].clone().requires_grad_()
        y = layer(x)
        y.backward(slopes[rank])
        comm.all_reduce(layer.gate.weight.grad)

        wanted = torch.stack([whole(each) for each in inputs.requires_grad_()])
        wanted.backward(slopes)
        compare(rank, "outputs", y, wanted[rank])
        compare(rank, "input gradients", x.grad, inputs.grad[rank])
        compare(rank, "router gradients", layer.gate.weight.grad, whole.gate.weight.grad)
        for name, parameter in layer.experts.named_parameters():
            everyone = whole.experts.get_parameter(name).grad
            compare(rank, f"{name} gradients", parameter.grad, everyone.chunk(RANKS)[rank])

        checked.wait()  # under MPS, a kill during any kernel would fail the other processes too
        if rank == RANKS - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with torch.no_grad():
            whole.experts.down_proj[-LOCAL:] = 0
            for _ in range(3):
                y = layer(x)
            compare(rank, "outputs without the dead rank's experts", y, whole(x))
        print(f"rank {rank}: mask {layer.experts.exchange.get_mask().tolist()}\n", end="")


def main() -> int:
    on_gpu = sys.argv[1:] == ["cuda"] if sys.argv[1:] else torch.cuda.is_available()
    memory = "gpu" if on_gpu else "host"
    context = multiprocessing.get_context("spawn")
    arguments = gdactl.create_job_id("127.0.0.1"), memory, context.Barrier(RANKS, timeout=120)
    ranks = [context.Process(target=run, args=(rank, *arguments)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return int([process.exitcode for process in ranks] != [0] * (RANKS - 1) + [-signal.SIGKILL])


if __name__ == "__main__":
    sys.exit(main())
