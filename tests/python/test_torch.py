"""Runs torch_ranks.py on the CPU, with the PyTorch that tests/nccl/torch_import.py has unpacked.

usage: test_torch.py ENVIRONMENT/bin/gdactl FOLDER
"""

import sys
from pathlib import Path

from case import GDACTL, ProgramCase, main, skip


class Torch(ProgramCase):
    def test_two_ranks(self):
        env = {"PYTHONPATH": sys.argv[2], "GDA_MEMORY": "host", "GDA_INTERFACE": "lo"}
        env |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        program = Path(GDACTL).with_name("python"), Path(__file__).with_name("torch_ranks.py")
        # That PyTorch has no NCCL library but the wheel's.
        done = self.gdactl("nccl", "--", *program, self.scratch, env=env, timeout=240)
        self.assertEqual(done.stderr.splitlines().count("OK"), 2, done.stderr)


if __name__ == "__main__":
    if not Path(sys.argv[2], "packages").exists():
        skip("the test nccl-torch-import has not downloaded PyTorch")
    main()
