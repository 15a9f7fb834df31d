"""Trains in each of PyTorch's parallel ways, and compares with one process. See forks.py."""

import copy
import importlib

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from forks import DEVICE, ON_GPU, GroupCase, main, only_on_gpu
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel

WIDTH, ROWS = 64, 512  # a pipeline's messages are too long to be buffered
COMPILER = "inductor" if ON_GPU else "aot_eager"


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def fit(model, batch, steps=3):
    for _ in range(steps):
        model(batch).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= parameter.grad
                parameter.grad = None
    return model


class Training(GroupCase):
    def setUp(self):
        super().setUp()
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(self.size)]
        self.model = nn.Sequential(*layers).to(DEVICE)
        self.batch = torch.randn(self.size * ROWS, WIDTH).to(DEVICE)
        self.mine = self.batch.chunk(self.size)[self.rank]
        self.alone = fit(copy.deepcopy(self.model), self.batch)

    def mesh(self, *shape, **names):
        return dist.init_device_mesh(DEVICE.type, shape or (self.size,), **names)

    def check(self, model):
        found = [whole(parameter) for parameter in model.parameters()]
        torch.testing.assert_close(found, list(self.alone.parameters()))

    def test_ddp(self):
        for options in {}, {"find_unused_parameters": True}, {"static_graph": True}:
            model = copy.deepcopy(self.model)
            self.check(
                fit(DistributedDataParallel(model, bucket_cap_mb=0.01, **options), self.mine)
            )

    def test_ddp_with_a_hook(self):
        model = DistributedDataParallel(self.model)
        model.register_comm_hook(None, allreduce_hook)
        self.check(fit(model, self.mine))

    def test_ddp_with_uneven_inputs(self):
        model = DistributedDataParallel(nn.Linear(2, 1, bias=False).to(DEVICE))
        with model.join(divide_by_initial_world_size=False):
            for _ in range(1 + self.rank):
                model.zero_grad()
                model(torch.full((1, 2), 12.0, device=DEVICE)).sum().backward()
                self.assertEqual(model.module.weight.grad.tolist(), [[12, 12]])

    def test_fsdp2(self):
        for shape in (self.size,), (2, self.size // 2):
            model = copy.deepcopy(self.model)
            mesh = self.mesh(*shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
            for module in *model, model:
                fully_shard(module, mesh=mesh)
            self.check(fit(model, self.mine))

    def test_tensor_parallel(self):
        plan = {"0.0": parallel.ColwiseParallel(), "1.0": parallel.RowwiseParallel()}
        self.check(fit(parallel.parallelize_module(self.model, self.mesh(), plan), self.batch))

    def test_redistribution(self):
        tensor = distribute_tensor(self.batch[:-1], self.mesh(), [Shard(0)])
        for placement in Shard(1), Replicate():
            tensor = tensor.redistribute(placements=[placement])
            self.same(tensor.full_tensor(), self.batch[:-1])

    def test_pipelines(self):
        alone, last = copy.deepcopy(self.model), self.rank == self.size - 1
        nn.functional.mse_loss(alone(self.batch), self.batch).backward()
        for kind in pipelining.ScheduleGPipe, pipelining.Schedule1F1B:
            layer = copy.deepcopy(self.model[self.rank])
            stage = pipelining.PipelineStage(layer, self.rank, self.size, DEVICE)
            schedule = kind(stage, self.size, loss_fn=nn.functional.mse_loss)
            schedule.step(*[self.batch] * (self.rank == 0), target=self.batch if last else None)
            torch.testing.assert_close(layer[0].weight.grad, alone[self.rank][0].weight.grad)

    def test_a_functional_result_is_awaited_by_the_next_call(self):
        total = functional.all_reduce(torch.ones(4, device=DEVICE), "sum", dist.group.WORLD)
        dist.all_reduce(total)
        self.assertEqual(total.tolist(), [self.size**2] * 4)

    @only_on_gpu
    def test_a_step_of_ddp_in_a_graph(self):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.alone = fit(copy.deepcopy(self.model), self.batch, 13)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # PyTorch asks for 11 steps before the capture
            model = fit(DistributedDataParallel(self.model), self.mine, 11)
        with torch.cuda.graph(graph, stream=stream):
            fit(model, self.mine, 1)
        graph.replay()
        graph.replay()
        self.check(model)

    def test_compile(self):
        def step(x, group):
            x = x * 2
            dist.all_reduce(x)
            dist.all_reduce(x, group=group)
            return functional.all_gather_tensor(x + 1, 0, dist.group.WORLD) * 2

        compiled = torch.compile(step, fullgraph=True, backend=COMPILER)
        found = compiled(torch.ones(2, device=DEVICE), dist.new_group())
        self.assertEqual(found.tolist(), [4 * self.size**2 + 2] * 2 * self.size)

    def test_compile_ddp(self):
        model = torch.compile(DistributedDataParallel(self.model), backend=COMPILER)
        self.check(fit(model, self.mine))


if __name__ == "__main__":
    if not ON_GPU:  # once for both ranks; on a GPU it may start CUDA, which no fork survives
        importlib.import_module("torch._dynamo.backends.debugging")
    main(4 if ON_GPU else 2)
