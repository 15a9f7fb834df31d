"""PyTorch's tensors, and the calls of the backend of torch.distributed. See forks.py."""

import time
import unittest
import weakref
from datetime import timedelta
from unittest import mock

import gdactl
import torch
import torch.distributed as dist
from forks import DEVICE, ON_GPU, GroupCase, init, main, only_on_cpu, only_on_gpu
from torch.distributed.distributed_c10d import _abort_process_group, _coalescing_manager

LONG = 300_000  # elements that no send buffers
SLEEP_CYCLES = 200_000_000


def of(rank, dtype=torch.float32, length=6):
    return (torch.arange(length) % 2 + rank + 1).to(dtype).to(DEVICE)


def zeros(*shape, **options):
    return torch.zeros(*shape, device=DEVICE, **options)


class Tensors(unittest.TestCase):
    def setUp(self):
        self.comm = self.enterContext(gdactl.join(memory="gpu" if ON_GPU else "host", timeout=60))
        self.rank = self.comm.rank

    def test_types(self):
        for dtype in torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2:
            x = of(self.rank, dtype)
            self.comm.all_reduce(x)
            self.assertEqual(x.float().tolist(), [3, 5] * 3)

    def test_dlpack_names_types_as_pytorch_does(self):
        for name in *gdactl._library.TYPES, "bool", "complex64":
            x = torch.zeros(4, 3, dtype=getattr(torch, name))[1:]
            found = gdactl._arrays.from_dlpack(x, True)
            self.assertEqual((found.dtype, found.address, found.length), (name, x.data_ptr(), 9))

    def test_a_parameter_into_a_window(self):
        window = self.comm.window(24)
        self.comm.all_reduce(torch.nn.Parameter(of(self.rank)), window.torch(torch.float32))
        self.assertEqual(window.torch(torch.float32).tolist(), [3, 5] * 3)

    def test_bad_tensors(self):
        for message, x in [
            ("not contiguous", of(0)[::2]),
            ("not contiguous", of(0).to_sparse()),
            ("on meta, which is neither", of(0).to("meta")),
            ("conjugate", of(0, torch.complex64).conj()),
            *[("on host memory, but the communicator is on GPU 0", of(0).cpu())] * ON_GPU,
        ]:
            with self.assertRaisesRegex(gdactl.InvalidError, message):
                self.comm.broadcast(x, root=0)


class Backend(GroupCase):
    def test_reductions(self):
        x, half = of(self.rank), zeros(3)
        future = dist.all_reduce(x, dist.ReduceOp.AVG, async_op=True).get_future()
        self.same(future.wait(), (of(0) + of(1)) / 2)
        x = of(self.rank)
        dist.reduce(x, 1, dist.ReduceOp.PRODUCT)
        self.same(x, of(0) * of(1) if self.rank else of(0))
        dist.reduce_scatter(half, list(of(self.rank).chunk(2)), dist.ReduceOp.MIN)
        self.same(half, of(0).chunk(2)[self.rank])
        part = zeros(1 + 4 * self.rank)
        dist.reduce_scatter(part, list(of(self.rank).split([1, 5])))
        self.same(part, (of(0) + of(1)).split([1, 5])[self.rank])
        x = of(self.rank)
        dist.all_reduce(x, dist._make_nccl_premul_sum(0.5))
        self.same(x, (of(0) + of(1)) / 2)
        flags = torch.tensor([True, bool(self.rank), False], device=DEVICE)
        dist.all_reduce(flags)
        self.assertEqual(flags.view(torch.uint8).tolist(), [1, 1, 0])
        with self.assertRaisesRegex(gdactl.UnsupportedError, "BXOR"):
            dist.all_reduce(of(0, torch.int32), dist.ReduceOp.BXOR)

    def test_copies(self):
        x, both, parts = of(self.rank), zeros(12), [zeros(6), zeros(6)]
        dist.all_gather_into_tensor(both, x)
        self.same(both, [of(0), of(1)])
        dist.gather(x, parts if self.rank else None, dst=1)
        self.same(parts, both * self.rank)
        dist.scatter(x, parts[::-1] if self.rank else None, src=1)
        self.same(x, of(self.after))
        dist.broadcast(x, 1)
        self.same(x, of(0))
        dist.all_to_all_single(x, of(self.rank))
        self.same(x, [of(r).chunk(2)[self.rank] for r in (0, 1)])
        out = zeros(2 + 8 * self.rank)
        dist.all_to_all_single(out, of(self.rank), [len(out) // 2] * 2, [1, 5])
        self.same(out, [of(r).split([1, 5])[self.rank] for r in (0, 1)])
        for lengths in (6, 6), (0, 3):
            parts = [zeros(length) for length in lengths]
            dist.all_gather(parts, of(self.rank, length=lengths[self.rank]))
            self.same(parts, [of(r, length=lengths[r]) for r in (0, 1)])
        objects = [None, None]
        dist.all_gather_object(objects, "x" * self.rank)
        self.assertEqual(objects, ["", "x"])

    def test_tensors_that_are_not_contiguous(self):
        for async_op in False, True:
            whole = of(self.rank).requires_grad_()
            work = dist.all_reduce(whole[::2], async_op=async_op)
            self.assertTrue(work is None or work.wait())
            self.assertEqual(whole.tolist(), [3, self.rank + 2] * 3)

    def test_a_call_returns_before_its_peer_makes_it(self):
        x, y, other = of(self.rank), of(self.rank), dist.new_group()
        dist.all_reduce(of(0))
        if self.rank == 0:
            works = [dist.all_reduce(x, async_op=True), dist.broadcast(y, 1, async_op=True)]
            self.assertFalse(works[0].is_completed())
            with self.assertRaises(RuntimeError):
                works[0].wait(timedelta(milliseconds=20))
        dist.barrier(other)
        if self.rank == 1:
            dist.all_reduce(x)
            works = [dist.broadcast(y, 1, async_op=True)]
        for work in works:
            work.wait()
        self.same([x, y], [of(0) + of(1), of(1)])

    def test_a_callback_may_make_a_call_and_wait_for_it(self):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

        time.sleep(0.05 * self.rank)  # so that rank 0's callback runs on its worker
        future = dist.all_reduce(of(self.rank), async_op=True).get_future().then(again)
        self.same(future.wait(), 2 * (of(0) + of(1)))

    def test_both_ranks_send_first(self):
        sent, got = of(self.rank, length=LONG), zeros(LONG)
        ops = [dist.P2POp(dist.isend, sent, self.after), dist.P2POp(dist.irecv, got, self.after)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        self.same(got, of(self.after, length=LONG))
        dist.send(of(self.rank + 7), self.after)
        dist.recv(got[:6], self.after)
        self.same(got[:6], of(self.after + 7))

    def test_a_batch_starts_without_a_wait(self):
        x, other = of(self.rank, length=LONG), dist.new_group()
        op = dist.P2POp(dist.irecv if self.rank else dist.isend, x, self.after)
        (work,) = dist.batch_isend_irecv([op])
        if self.rank == 1:
            work.wait()
            self.same(x, of(0, length=LONG))
        dist.barrier(other)
        work.wait()

    @only_on_cpu
    def test_sends_outside_a_batch_run_together(self):
        got = zeros(LONG)
        works = dist.isend(of(self.rank, length=LONG), self.after), dist.irecv(got, self.after)
        for work in works:
            work.wait()
        self.same(got, of(self.after, length=LONG))
        with self.assertRaisesRegex(gdactl.UnsupportedError, "tag"):
            dist.send(got, self.after, tag=1)

    def test_coalescing(self):
        for device in None, DEVICE:
            tensors = [of(self.rank, length=length) for length in (1, 6, LONG)]
            with _coalescing_manager(device=device, async_ops=True) as manager:
                for tensor in tensors:
                    dist.all_reduce(tensor)
            manager.wait()
            self.same(tensors, [of(0, length=len(x)) + of(1, length=len(x)) for x in tensors])
            outs = [zeros(12), zeros(12)]
            with _coalescing_manager(device=device):
                for i, out in enumerate(outs):
                    dist.all_gather_into_tensor(out, of(self.rank + 2 * i))
            self.same(outs, [of(r) for r in range(4)])

    def test_a_group_of_one_and_a_rank_that_has_gone(self):
        alone, pair, x = dist.new_group([1]), dist.new_group(), of(self.rank)
        dist.barrier(pair)
        if self.rank == 0:
            dist.destroy_process_group(pair)
            return
        dist.all_reduce(x, group=alone)
        self.same(x, of(1))
        x = x.cpu()
        for work in dist.irecv(x, 0, pair), dist.isend(x.clone(), 0, pair):
            with self.assertRaisesRegex(RuntimeError, "rank 0"):
                work.wait()
        with self.assertRaisesRegex(RuntimeError, "rank 0"):
            dist.all_reduce(x, group=pair, async_op=True).get_future().wait()

    def test_an_abort_ends_a_waiting_call(self):
        doomed, x = dist.new_group(), of(self.rank)
        dist.all_reduce(x, group=doomed)
        self.same(x, of(0) + of(1))
        if self.rank == 0:
            work = dist.all_reduce(x, group=doomed, async_op=True)
            _abort_process_group(doomed)
            if ON_GPU:
                torch.cuda.synchronize()
            else:
                self.assertRaisesRegex(RuntimeError, "abort", work.wait)
        dist.barrier()

    def test_an_awaited_work_has_completed_its_futures(self):
        time.sleep(0.05 * self.rank)
        work = dist.all_reduce(torch.ones(1, device=DEVICE), async_op=True)
        future = work.get_future().then(lambda _: time.sleep(0.05) or work.wait())
        work.wait()
        self.assertTrue(future.done())

    @unittest.skipIf(torch.__version__ >= "2.14", "only older versions depend on the plugins")
    @unittest.skipIf("FAKE" in dist.Backend._plugins, "any other plugin has the same effect")
    def test_other_backends_are_as_without_the_package(self):
        dist.destroy_process_group()
        with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
            dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.assertEqual(dist.group.WORLD._get_backend_name(), "gloo")

    def test_functional_collectives(self):
        ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
        total = of(0) + of(1)
        self.same(ops.wait_tensor(ops.all_reduce(of(self.rank), "sum", name)), total)
        both = ops.all_gather_into_tensor(of(self.rank), 2, name)
        self.same(ops.wait_tensor(both), [of(0), of(1)])
        half = ops.reduce_scatter_tensor(of(self.rank), "sum", 2, name)
        self.same(ops.wait_tensor(half), total.chunk(2)[self.rank])

    @only_on_gpu
    def test_calls_follow_the_current_stream(self):
        for async_op in None, False, True:  # the first loads the kernels, which would wait
            x, mine = zeros(6), of(self.rank)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(SLEEP_CYCLES)
                work = dist.all_reduce(x.add_(mine), async_op=bool(async_op))
                self.assertTrue(work is None or work.wait())
                self.assertTrue(async_op is None or not torch.cuda.current_stream().query())
                self.same(x, of(0) + of(1))

    @only_on_gpu
    def test_a_dropped_input_is_not_reused(self):
        both, other = zeros(12), dist.new_group()
        dist.all_reduce(of(0))
        zeros(6).fill_(9)
        if self.rank == 1:
            dist.barrier(other)
        x = of(self.rank)
        address, alive = x.data_ptr(), weakref.ref(x)
        dist.all_gather_into_tensor(both, x, async_op=True)
        del x
        if self.rank == 0:
            self.assertIsNone(alive())
            self.assertNotIn(address, [x.data_ptr() for x in [zeros(6) for _ in range(50)]])
            dist.barrier(other)
        dist.barrier()
        self.same(both, [of(0), of(1)])

    @only_on_gpu
    def test_graph(self):
        x, got, graph = of(self.rank), zeros(6), torch.cuda.CUDAGraph()
        dist.all_reduce(of(0))
        with torch.cuda.graph(graph):
            dist.all_reduce(x)
            dist.all_reduce(x, async_op=True).wait()
            mine = x + self.rank
            ops = [
                dist.P2POp(dist.isend, mine, self.after),
                dist.P2POp(dist.irecv, got, self.after),
            ]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
        for factor in 2, 8:
            graph.replay()
            self.same(got, factor * (of(0) + of(1)) + self.after)
            dist.all_reduce(of(0))

    @only_on_gpu
    def test_a_barrier_connects_for_a_batch_of_one_rank(self):
        got = zeros(6)
        dist.barrier(device_ids=[0] if self.rank else None)
        if self.rank == 0:
            ops = [dist.P2POp(dist.irecv, got, 0), dist.P2POp(dist.isend, of(5), 0)]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            self.same(got, of(5))

    @only_on_gpu
    def test_device_id_connects_at_once(self):
        dist.destroy_process_group()
        init("eager", device_id=DEVICE)
        x, graph = of(self.rank), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(x)
        graph.replay()
        self.same(x, of(0) + of(1))
        mesh = dist.init_device_mesh("cuda", (1, 2), mesh_dim_names=("one", "two"))
        dist.all_reduce(x, group=mesh.get_group("two"))
        self.same(x, 2 * (of(0) + of(1)))


@unittest.skipIf(torch.__version__ < "2.14", "the tests above have run that class")
class AsOnOlderVersions(Backend):
    def setUp(self):
        self.enterContext(mock.patch("gdactl.distributed.HAS_PYTHON_BACKENDS", False))
        self.enterContext(mock.patch.dict("os.environ", TORCH_FR_BUFFER_SIZE="0"))  # they lack it
        super().setUp()


if __name__ == "__main__":
    main(2)
