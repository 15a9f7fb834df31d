"""Trains a small GPT-2 under FSDP2 in bf16, and goes on from its last checkpoint if it has one.

    gdactl nccl -- torchrun --nproc-per-node 3 gpt2.py --die-at 20 saved docs/*.md
    gdactl nccl -- torchrun --nproc-per-node 2 gpt2.py saved docs/*.md

The model reads bytes, so it needs no download. A step's batch does not depend on the number of
ranks, so the second run repeats the first's losses from the checkpoint on.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

BATCH, LENGTH = 24, 128  # sequences over all ranks, and bytes in each


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--die-at", type=int, metavar="STEP", help="kill the last rank then")
    return parser.parse_args()


def make_model(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 256, "n_layer": 4, "n_head": 4}
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = GPT2LMHeadModel(config).to(device)
    for module in *model.transformer.h, model:
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


def batch_of(text: torch.Tensor, step: int) -> torch.Tensor:
    """This rank's share of a step's sequences, each with the byte that follows it."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - LENGTH, (BATCH, 1), generator=generator)
    return text[starts + torch.arange(LENGTH + 1)][dist.get_rank() :: dist.get_world_size()].long()


def save(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path, step: int) -> None:
    """A checkpoint gets its name only once it is whole."""
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"weights": weights, "moments": moments}, checkpoint_id=folder / f"partial-{step}")
    if dist.get_rank() == 0:
        (folder / f"partial-{step}").rename(folder / f"step-{step}")


def restore(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Returns the number of steps that were done."""
    step = max((int(path.name.split("-")[1]) for path in folder.glob("step-*")), default=0)
    if step:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"weights": weights, "moments": moments}, checkpoint_id=folder / f"step-{step}")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return step


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rank, size = dist.get_rank(), dist.get_world_size()

    content = bytearray().join(path.read_bytes() for path in arguments.texts)
    text = torch.frombuffer(content, dtype=torch.uint8)
    model = make_model(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    for step in range(restore(model, optimizer, arguments.folder) + 1, arguments.steps + 1):
        batch = batch_of(text, step).to(device)
        logits = model(batch[:, :-1]).logits.float()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        if step == arguments.die_at and rank == size - 1:
            torch.cuda.synchronize()
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % arguments.save_every == 0:
            save(model, optimizer, arguments.folder, step)
        mean = loss.detach()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        if rank == 0:
            print(f"step {step} loss {mean.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
