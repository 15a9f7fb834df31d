"""PyTorch's tensors on the CPU, and the backend of torch.distributed.

usage: torch_ranks.py FOLDER

It forks into two ranks, so that PyTorch is imported only once.
"""

import multiprocessing
import os
import sys
import unittest
from datetime import timedelta

import gdactl
import torch
import torch.distributed as dist


def of(rank, dtype=torch.float32):
    return (torch.arange(6) % 2 + rank + 1).to(dtype)


class Tensors(unittest.TestCase):
    def setUp(self):
        self.comm = self.enterContext(world.split(0))
        self.rank = self.comm.rank

    def test_types(self):
        for dtype in torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2:
            x = of(self.rank, dtype)
            self.comm.all_reduce(x)
            self.assertEqual(x.float().tolist(), [3, 5] * 3)

    def test_dlpack_names_types_as_pytorch_does(self):
        for name in *gdactl._library.TYPES, "bool", "complex64":
            x = torch.zeros(4, 3, dtype=getattr(torch, name))[1:]
            found = gdactl._arrays.from_dlpack(x, -1, True)
            self.assertEqual((found.dtype, found.address, found.length), (name, x.data_ptr(), 9))

    def test_a_parameter_into_a_window(self):
        window = self.comm.window(24)
        self.comm.all_reduce(torch.nn.Parameter(of(self.rank)), window.torch(torch.float32))
        self.assertEqual(window.numpy("f4").tolist(), [3, 5] * 3)

    def test_bad_tensors(self):
        for message, x in [
            ("not contiguous", of(0)[::2]),
            ("not contiguous", of(0).to_sparse()),
            ("on meta, but the communicator is on host memory", of(0).to("meta")),
            ("conjugate", of(0, torch.complex64).conj()),
        ]:
            with self.assertRaisesRegex(gdactl.InvalidError, message):
                self.comm.broadcast(x, root=0)


class Backend(unittest.TestCase):
    def setUp(self):
        self.rank, self.other = world.rank, 1 - world.rank
        store = dist.FileStore(f"{sys.argv[1]}/{self.id()}", 2)
        timeout = timedelta(seconds=60)
        dist.init_process_group(
            "gdactl", store=store, rank=self.rank, world_size=2, timeout=timeout
        )
        self.addCleanup(dist.destroy_process_group)

    def same(self, found, expected):
        found, expected = (torch.cat(x) if isinstance(x, list) else x for x in (found, expected))
        self.assertEqual(found.tolist(), expected.tolist())

    def test_reductions(self):
        x, half = of(self.rank), torch.zeros(3)
        future = dist.all_reduce(x, dist.ReduceOp.AVG, async_op=True).get_future()
        self.same(future.wait(), (of(0) + of(1)) / 2)
        x = of(self.rank)
        dist.reduce(x, 1, dist.ReduceOp.PRODUCT)
        self.same(x, of(0) * of(1) if self.rank else of(0))
        dist.reduce_scatter(half, list(of(self.rank).chunk(2)), dist.ReduceOp.MIN)
        self.same(half, of(0).chunk(2)[self.rank])
        with self.assertRaisesRegex(gdactl.UnsupportedError, "BXOR"):
            dist.all_reduce(of(0, torch.int32), dist.ReduceOp.BXOR)

    def test_copies(self):
        x, both, parts = of(self.rank), torch.zeros(12), [torch.zeros(6), torch.zeros(6)]
        dist.all_gather_single(both, x)
        self.same(both, [of(0), of(1)])
        dist.gather(x, parts if self.rank else None, dst=1)
        self.same(parts, both * self.rank)
        dist.scatter(x, parts[::-1] if self.rank else None, src=1)
        self.same(x, of(self.other))
        dist.broadcast(x, 1)
        self.same(x, of(0))
        dist.all_to_all_single(x, of(self.rank))
        self.same(x, [of(r).chunk(2)[self.rank] for r in (0, 1)])
        out = torch.zeros(2 + 8 * self.rank)
        dist.all_to_all_single(out, of(self.rank), [len(out) // 2] * 2, [1, 5])
        self.same(out, [of(r).split([1, 5])[self.rank] for r in (0, 1)])
        objects = [None, None]
        dist.all_gather_object(objects, "x" * self.rank)
        self.assertEqual(objects, ["", "x"])

    def test_both_ranks_send_first(self):
        got, kinds = torch.zeros(6), (dist.isend, dist.irecv)
        ops = [
            dist.P2POp(k, x, self.other) for k, x in zip(kinds, (of(self.rank), got), strict=True)
        ]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        self.same(got, of(self.other))
        with self.assertRaisesRegex(gdactl.UnsupportedError, "tag"):
            dist.send(got, self.other, tag=1)

    def test_a_group_of_one_and_a_rank_that_has_gone(self):
        alone, pair, x = dist.new_group([1]), dist.new_group(), of(self.rank)
        dist.barrier(pair)
        if self.rank == 0:
            dist.destroy_process_group(pair)
            return
        dist.all_reduce(x, group=alone)
        self.same(x, of(1))
        works = [dist.irecv(x, 0, pair), dist.isend(of(0), 0, pair)]
        for work in works:
            with self.assertRaisesRegex(gdactl.AbortedError, "rank 0"):
                work.wait()

    def test_functional_collectives(self):
        ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
        total = of(0) + of(1)
        self.same(ops.wait_tensor(ops.all_reduce(of(self.rank), "sum", name)), total)
        both = ops.all_gather_into_tensor(of(self.rank), 2, name)
        self.same(ops.wait_tensor(both), [of(0), of(1)])
        half = ops.reduce_scatter_tensor(of(self.rank), "sum", 2, name)
        self.same(ops.wait_tensor(half), total.chunk(2)[self.rank])


world: gdactl.Comm


def run(rank, address):
    global world
    os.environ.update(GDA_RANK=str(rank), GDA_SIZE="2", GDA_ADDRESS=address)
    with gdactl.join(timeout=60) as world:
        unittest.main(argv=sys.argv[:1], failfast=True)


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run, args=(rank, f"@torch-{os.getpid()}")) for rank in (0, 1)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    sys.exit(any(each.exitcode for each in ranks))
