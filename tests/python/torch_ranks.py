"""PyTorch's tensors on the CPU. It forks into two ranks, so that PyTorch is imported only once.

usage: torch_ranks.py FOLDER
"""

import multiprocessing
import os
import sys
import unittest

import gdactl
import torch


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
