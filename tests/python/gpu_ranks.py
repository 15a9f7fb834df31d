"""The package on a GPU: CuPy, DLPack, streams, windows and lifetimes. See forks.py."""

import gc
import os
import signal
import threading
import time
import unittest
import weakref
from unittest import mock

import cupy
import gdactl
import torch
from forks import main
from gdactl.experts import Experts

SLEEP_CYCLES = 200_000_000


class Foreign:
    """Has DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def of(rank):
    return cupy.asarray([rank + 1.0] * 6, "f4")


class OnGpu(unittest.TestCase):
    def setUp(self):
        self.comm = self.enterContext(gdactl.join(memory="gpu", timeout=60))
        self.rank = self.comm.rank

    def test_each_kind_of_array(self):
        self.assertEqual(self.comm.gpu, 0)
        for wrap in cupy.asarray, Foreign, torch.from_dlpack, lambda x: Foreign(torch.as_tensor(x)):
            x, both = of(self.rank), cupy.zeros(12, "f4")
            self.comm.all_gather(wrap(x), wrap(both))
            self.comm.all_reduce(wrap(x[1:]))
            self.comm.all_reduce(wrap(x[:0]))
            self.comm.barrier()
            self.assertEqual(both.tolist() + x.tolist()[1:], [1] * 6 + [2] * 6 + [3] * 5)
            self.comm.send_recv([(wrap(of(self.rank)), 1 - self.rank)], [(wrap(x), 1 - self.rank)])
            self.assertEqual(x.tolist(), [2 - self.rank] * 6)

    def test_without_a_choice_of_memory_it_takes_host_arrays_too(self):
        with gdactl.join(timeout=60) as comm, comm.split(0, -comm.rank) as part:
            on_host, on_gpu = of(self.rank).get(), of(self.rank)
            (comm.recv if self.rank else comm.send)(on_host[:1], 1 - self.rank)
            part.broadcast(on_host[1:2], root=0)
            comm.all_reduce(on_gpu)
            comm.all_reduce(on_host)
            comm.barrier()
            self.assertEqual(on_host.tolist() + on_gpu.tolist(), [2, 4] + [3] * 10)
            with self.assertRaisesRegex(gdactl.InvalidError, "on GPU 0, but .* on host memory"):
                comm.all_reduce(on_host, on_gpu)

    def test_bad_arrays(self):
        for message, x in [
            ("not contiguous", of(0)[::2]),
            ("not contiguous", Foreign(of(0)[::2])),
            ("on host memory, but the communicator is on GPU 0", of(0).get()),
            ("cannot reduce int16", cupy.zeros(2, "i2")),
        ]:
            with self.assertRaisesRegex(gdactl.InvalidError, message):
                self.comm.all_reduce(x)

    def test_a_call_follows_its_librarys_stream(self):
        stream = torch.cuda.Stream()
        on_stream = torch.cuda.stream(stream), cupy.cuda.ExternalStream(stream.cuda_stream)
        # The first turn loads the kernels, which would wait for the stream.
        for turn, wrap in enumerate([torch.as_tensor, torch.as_tensor, cupy.asarray]):
            x = torch.zeros(6, device="cuda")
            array = wrap(x)
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(SLEEP_CYCLES)
                x.add_(self.rank + 1)
            with on_stream[wrap is cupy.asarray]:
                self.comm.all_reduce(array)
            self.assertTrue(turn == 0 or not stream.query())
            self.comm.synchronize()
            self.assertTrue(stream.query())
            self.assertEqual(x.tolist(), [3] * 6)

    def test_dropped_arrays_are_not_reused(self):
        out = torch.zeros(6, device="cuda")
        x = torch.full_like(out, self.rank + 1)
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(SLEEP_CYCLES)
            self.comm.all_reduce(x, out)
        del x
        others = [torch.full_like(out, 9) for _ in range(50)]
        self.comm.synchronize()
        self.assertEqual((out.tolist(), others[0].tolist()), ([3] * 6, [9] * 6))
        for wrap in cupy.asarray, Foreign:
            x = wrap(of(self.rank))
            self.comm.all_reduce(x)
            alive = weakref.ref(x)
            del x
            self.assertIsNotNone(alive())
            self.comm.synchronize()
            self.assertIsNone(alive())

    def test_a_window_as_both_kinds_of_array(self):
        with self.comm.split(0) as part:
            window = part.window(4 << 20)
            x, y = window.torch(torch.float32), window.cupy("f4")
            self.assertEqual((x.data_ptr(), len(x), x.sum().item()), (y.data.ptr, 1 << 20, 0))
            part.all_reduce(x.fill_(self.rank + 1))
            part.all_reduce(y)
            self.assertRaisesRegex(gdactl.InvalidError, "on GPU 0", window.numpy, "f4")
            memory = weakref.ref(window._memory)
        del window, y
        gc.collect()
        self.assertEqual(x.unique().tolist(), [6])
        del x
        gc.collect()
        self.assertIsNone(memory())

    def test_a_graph(self):
        x, graph = torch.ones(6, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.comm.all_reduce(x)
        graph.replay()
        graph.replay()
        self.assertEqual(x.tolist(), [4] * 6)

    def test_the_engine_copies_while_the_program_waits_in_the_driver(self):
        def free():
            cupy.cuda.runtime.free(cupy.cuda.runtime.malloc(4 << 20))

        x = torch.full((1, 512), self.rank + 1.0, dtype=torch.bfloat16, device="cuda")
        ids, wanted = torch.tensor([[1 - self.rank]], device="cuda"), [2 - self.rank] * 512
        for path, load_a_kernel in ("tcp", x.sin), ("copy", x.tanh):
            with (
                mock.patch.dict("os.environ", GDA_PATH=path),
                gdactl.join(memory="gpu", timeout=3) as comm,
            ):
                experts = Experts(comm, experts=2, top_k=1, hidden=512, max_tokens=1)
                for wait_in_the_driver in x.cpu, x[0, 0].item, load_a_kernel, free:
                    time.sleep(0.1 * self.rank)
                    rows = experts.dispatch(x, ids).rows
                    wait_in_the_driver()
                    self.assertEqual(rows[0, 0].tolist(), wanted)
                    comm.synchronize()

    def test_ctrl_c_ends_a_wait_for_the_stream(self):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with self.comm.split(0) as part:
            if self.rank == 0:
                part.all_reduce(of(0))
                threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
                self.assertRaises(KeyboardInterrupt, part.synchronize)
            self.comm.barrier()
            self.comm.synchronize()
            with self.assertRaisesRegex(gdactl.AbortedError, "KeyboardInterrupt"):
                part.barrier()
                part.synchronize()


if __name__ == "__main__":
    main(2)
