"""What PyTorch asks of NCCL beyond DDP. Each rank runs this under torchrun; see pytorch.sh."""

import os
import sys
import time
import unittest

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group
from torch.distributed.fsdp import fully_shard

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
NEXT, BEFORE = (RANK + 1) % SIZE, (RANK - 1) % SIZE
DEVICE = torch.device("cuda", 0)


def values(rank, count=100_003, dtype=torch.float32):
    return ((torch.arange(count, device=DEVICE) * (rank + 1)) % 17).to(dtype)


def total(*args):
    return sum(values(rank, *args) for rank in range(SIZE))


class Calls(unittest.TestCase):
    def same(self, got, wanted):
        self.assertTrue(torch.equal(got, wanted), f"{got} is not {wanted}")

    def test_all_reduce(self):
        for dtype in torch.float32, torch.bfloat16, torch.float16, torch.int64:
            # With expandable segments the largest is in several pieces.
            for count in 1, 100_003, 30_000_000:
                data = values(RANK, count, dtype)
                dist.all_reduce(data)
                self.same(data, total(count, dtype))
        data = values(RANK)
        dist.all_reduce(data, dist._make_nccl_premul_sum(0.5))
        self.same(data, total() / 2)
        dist.barrier()

    def test_slices(self):
        whole, part = values(0, SIZE * 999), values(0, 999)
        dist.all_gather_into_tensor(whole, values(RANK, 999))
        self.same(whole, torch.cat([values(rank, 999) for rank in range(SIZE)]))
        dist.reduce_scatter_tensor(part, values(RANK, SIZE * 999))
        self.same(part, total(SIZE * 999).chunk(SIZE)[RANK])
        dist.all_to_all_single(whole, values(RANK, SIZE * 999))
        parts = [values(rank, SIZE * 999).chunk(SIZE)[RANK] for rank in range(SIZE)]
        self.same(whole, torch.cat(parts))

    def test_uneven_all_to_all(self):
        got = torch.empty(SIZE * RANK, device=DEVICE)
        sent = torch.full((sum(range(SIZE)),), float(RANK), device=DEVICE)
        dist.all_to_all_single(got, sent, [RANK] * SIZE, list(range(SIZE)))
        self.assertEqual(got.tolist(), [rank for rank in range(SIZE) for _ in range(RANK)])

    def test_objects(self):
        names = [None] * SIZE
        dist.gather_object("x" * RANK, names if RANK == 1 else None, dst=1)
        dist.broadcast_object_list(names, src=1)
        self.assertEqual(names, ["x" * rank for rank in range(SIZE)])

    def test_send_and_recv(self):
        got = values(RANK)
        ring = [dist.P2POp(dist.isend, values(RANK), NEXT), dist.P2POp(dist.irecv, got, BEFORE)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        self.same(got, values(BEFORE))
        if RANK == 0:
            dist.send(values(9), 1)
        elif RANK == 1:
            dist.recv(got, 0)
            self.same(got, values(9))

    def test_subgroup(self):
        group = dist.new_group([0, 1])
        if RANK < 2:
            data = values(RANK)
            dist.all_reduce(data, group=group)
            self.same(data, values(0) + values(1))

    def test_graph(self):
        data, graph = values(RANK), torch.cuda.CUDAGraph()
        dist.all_reduce(values(RANK))
        with torch.cuda.graph(graph):
            dist.all_reduce(data)
        graph.replay()
        graph.replay()
        self.same(data, SIZE * total())

    def test_registered_pool(self):
        backend = dist.group.WORLD._get_backend(DEVICE)
        # PyTorch offers NCCL's allocator only on a GPU that has multicast.
        allocator = backend.mem_allocator if backend.supports_tensor_alloc(DEVICE) else None
        pool, mine = torch.cuda.MemPool(allocator), values(RANK, 3_000_000)
        with torch.cuda.use_mem_pool(pool):
            data = torch.empty_like(mine)
        backend.register_mem_pool(pool, symm=True)
        dist.all_reduce(data.copy_(mine))
        self.same(data, total(3_000_000))
        backend.deregister_mem_pool(pool)

    def test_sharded_model(self):
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Linear(500, 64, bias=False, device=DEVICE))
        model(values(RANK, 500)).sum().backward()
        self.same(model.weight.grad.full_tensor()[-1], total(500) / SIZE)

    def test_abort_ends_a_waiting_collective(self):
        group, data = dist.new_group(), values(RANK)
        dist.all_reduce(data, group=group)
        dist.barrier()
        start = time.monotonic()
        if RANK == 0:
            dist.all_reduce(data, group=group, async_op=True)
        time.sleep(0.2 if RANK == 0 else 1)
        _abort_process_group(group)
        torch.cuda.synchronize()
        self.assertLess(time.monotonic() - start, 50, "only the deadline ended it")


if __name__ == "__main__":
    torch.cuda.set_device(DEVICE)
    eager = os.environ.get("TORCH_NCCL_USE_COMM_NONBLOCKING") == "1"
    dist.init_process_group("nccl", device_id=DEVICE if eager else None)
    result = unittest.main(exit=False, verbosity=2 if RANK == 0 else 0).result
    dist.destroy_process_group()
    sys.exit(not result.wasSuccessful())
