"""Forks a test program into ranks, so that PyTorch is imported only once.

usage: PROGRAM cpu|cuda [TEST...]. All ranks use GPU 0.
"""

import faulthandler
import multiprocessing
import os
import sys
import tempfile
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist

DEVICE = torch.device("cuda", 0) if sys.argv[1] == "cuda" else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
HANG_SECONDS = int(os.environ.get("HANG_SECONDS", "200"))
only_on_gpu = unittest.skipUnless(ON_GPU, "it needs a GPU")
only_on_cpu = unittest.skipIf(ON_GPU, "it is about CPU tensors")


def fork(size, body):
    """Runs body(rank, folder) in each rank, and gives their exit statuses."""

    def run(rank):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        os.environ.update(GDA_RANK=str(rank), GDA_SIZE=str(size), GDA_ADDRESS=f"@{folder}")
        os.environ.update(RANKS_FOLDER=folder, GDA_INTERFACE="lo")
        if ON_GPU:
            torch.cuda.set_device(DEVICE)
        body(rank, folder)

    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=run, args=[rank]) for rank in range(size)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
    return [each.exitcode for each in ranks]


def init(name, **options):
    rank, size = int(os.environ["GDA_RANK"]), int(os.environ["GDA_SIZE"])
    store = dist.FileStore(f"{os.environ['RANKS_FOLDER']}/{name}", size)
    options.setdefault("timeout", timedelta(seconds=HANG_SECONDS))
    dist.init_process_group("gdactl", store=store, rank=rank, world_size=size, **options)


class GroupCase(unittest.TestCase):
    """Each test has a default group of its own."""

    def setUp(self):
        init(self.id())
        self.addCleanup(dist.destroy_process_group)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.after, self.before = (self.rank + 1) % self.size, (self.rank - 1) % self.size

    def same(self, found, expected):
        found, expected = (torch.cat(x) if isinstance(x, list) else x for x in (found, expected))
        self.assertTrue(torch.equal(found, expected), f"{found} is not {expected}")


def main(size):
    """Runs the program's tests in each rank."""

    def run(rank, folder):
        unittest.main(argv=[sys.argv[0], *sys.argv[2:]], verbosity=2 if rank == 0 else 1)

    sys.exit(any(fork(size, run)))
