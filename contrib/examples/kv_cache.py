"""Disaggregated inference. One process prefills prompts into a pool of pages. Decoders come and go,
and each reads its prompt's pages and generates from them. One is killed while it holds pages.

usage: kv_cache.py [--model NAME] [--device cuda] [--tokens N]

It needs PyTorch and transformers, and exits 1 unless the tokens are those of a single process.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue

import torch
from gdactl.nixl import nixl_agent, nixl_agent_config
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

PAGE_TOKENS, POOL_PAGES = 4, 64
PROMPTS = [
    "The quickest way to move a cache from one machine to another is",
    "Once upon a time, in a data centre far away, there lived a small",
    "This decoder is killed before it has read a single page of",
    "When the network came back, the first thing that the engineers did was",
]
KILLED = 2


def forward(model: PreTrainedModel, tokens: list[int], cache: DynamicCache) -> int:
    """Extends the cache, and returns the likeliest next token."""
    inputs = torch.tensor([tokens], device=model.device)
    return int(model(inputs, past_key_values=cache).logits[0, -1].argmax())


def generate(model: PreTrainedModel, token: int, cache: DynamicCache, count: int) -> list[int]:
    tokens = [token]
    while len(tokens) < count:
        tokens.append(forward(model, tokens[-1:], cache))
    return tokens


def make_pool(model: PreTrainedModel, pages: int) -> torch.Tensor:
    """By page: each layer's keys and values of PAGE_TOKENS tokens."""
    forward(model, [0], cache := DynamicCache())
    _, heads, _, width = cache.layers[0].keys.shape
    shape = pages, PAGE_TOKENS, len(cache.layers), 2, heads, width
    return torch.zeros(shape, dtype=model.dtype, device=model.device)


def settle(model: PreTrainedModel) -> None:
    """An agent knows nothing of streams."""
    if model.device.type == "cuda":
        torch.cuda.synchronize()


def start_agent(name: str) -> nixl_agent:
    return nixl_agent(name, nixl_agent_config(interface="lo"))


def prefill(
    model: PreTrainedModel, pool: torch.Tensor, tokens: list[int], free: list[int]
) -> tuple[int, list[int]]:
    token = forward(model, tokens, cache := DynamicCache())
    layers = torch.stack([torch.cat((layer.keys, layer.values)) for layer in cache.layers])
    pages = []
    for part in layers.permute(3, 0, 1, 2, 4).split(PAGE_TOKENS):
        pages.append(free.pop())
        pool[pages[-1], : len(part)] = part
    settle(model)
    return token, pages


def serve(model: PreTrainedModel, device: str, results: Queue) -> None:
    pool = make_pool(model.to(device), POOL_PAGES)
    free, gone = random.sample(range(POOL_PAGES), POOL_PAGES), 0
    held: dict[str, list[int]] = {}
    with start_agent("prefiller") as agent:
        agent.register_memory(pool, access="r")
        results.put(agent.get_agent_metadata())
        while gone < len(PROMPTS):
            for kind, name, notification, cause in agent.get_events(timeout=None):
                if kind == "notified" and notification != b"read":
                    token, held[name] = prefill(model, pool, json.loads(notification), free)
                    agent.send_notif(name, json.dumps([token, pool.data_ptr(), held[name]]))
                elif name in held:
                    print(f"{len(held[name])} pages of {name} are free: {cause or 'it has them'}")
                    free += held.pop(name)
                gone += kind == "left"
    sys.exit(len(free) != POOL_PAGES)


def decode(
    model: PreTrainedModel,
    device: str,
    blob: bytes,
    number: int,
    prompt: list[int],
    count: int,
    results: Queue,
) -> None:
    pool = make_pool(model.to(device), -(-len(prompt) // PAGE_TOKENS))
    settle(model)
    with start_agent(f"decoder {number}") as agent:
        agent.register_memory(pool, access="")
        prefiller = agent.add_remote_agent(blob)
        agent.send_notif(prefiller, json.dumps(prompt))
        token, base, pages = json.loads(agent.get_events(timeout=None)[0].notification)
        if number == KILLED:
            os.kill(os.getpid(), signal.SIGKILL)
        size, memory = pool[0].nbytes, pool.device.type
        ours = agent.prep_xfer_dlist("", list(pool))
        theirs = agent.prep_xfer_dlist(prefiller, [(base, size, 0, size, POOL_PAGES)], memory)
        request = agent.make_prepped_xfer("READ", ours, range(len(pool)), theirs, pages, b"read")
        agent.transfer(request)
        agent.wait(request)
    cache = DynamicCache()
    for index, layer in enumerate(pool.flatten(0, 1)[: len(prompt)].permute(1, 2, 3, 0, 4)):
        cache.update(layer[:1].contiguous(), layer[1:].contiguous(), index)
    results.put((number, generate(model, token, cache, count)))


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=12)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # and no GPU is used yet, so the processes can be forked
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).eval()
    prompts = [tokenizer.encode(text) for text in PROMPTS]
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def start(function: Callable[..., None], *arguments: object) -> BaseProcess:
        process = context.Process(target=function, args=(model, args.device, *arguments, results))
        process.daemon = True
        process.start()
        return process

    prefiller = start(serve)
    blob = results.get(timeout=120)
    for wave in ((0, 1), (2, 3)):
        for decoder in [start(decode, blob, n, prompts[n], args.tokens) for n in wave]:
            decoder.join()
    decoded = dict(results.get(timeout=10) for _ in range(len(PROMPTS) - 1))
    prefiller.join()

    model.to(args.device)
    wrong = prefiller.exitcode != 0
    for number, tokens in sorted(decoded.items()):
        first = forward(model, prompts[number], cache := DynamicCache())
        same = tokens == generate(model, first, cache, args.tokens)
        wrong |= not same
        print("same" if same else "DIFFERENT", repr(PROMPTS[number] + tokenizer.decode(tokens)))
    return wrong


if __name__ == "__main__":
    sys.exit(main())
