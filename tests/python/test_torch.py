"""Runs the programs that need PyTorch, on the installed package.

usage: test_torch.py ENVIRONMENT/bin/gdactl FOLDER|gpu

On the CPU they take the PyTorch that tests/nccl/torch_import.py has unpacked in FOLDER. On a GPU
they take the PyTorch and CuPy of `python3`.
"""

import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from case import GDACTL, ROOT, ProgramCase, main, skip

ON_GPU = sys.argv[2] == "gpu"


class Torch(ProgramCase):
    @classmethod
    def setUpClass(cls):
        cls.bytecode = cls.enterClassContext(tempfile.TemporaryDirectory())

    def ranks(self, name, size=0):
        env = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        program = Path(__file__).parent / name
        if ON_GPU:
            (site,) = Path(GDACTL).parents[1].glob("lib/*/site-packages")
            (self.scratch / "site").mkdir()
            for path in site.glob("*gdactl*"):
                (self.scratch / "site" / path.name).symlink_to(path)
            env["PYTHONPATH"] = str(self.scratch / "site")
            # A killed rank may leave MPS unusable for the next.
            command = *[ROOT / "tests/support/with-mps"] * bool(size), "python3", "-B", program
        else:
            env |= {"PYTHONPATH": sys.argv[2], "PYTHONPYCACHEPREFIX": self.bytecode}
            env["PYTHONDONTWRITEBYTECODE"] = ""
            # That PyTorch has no NCCL library but the wheel's.
            command = GDACTL, "nccl", "--", Path(GDACTL).with_name("python"), program
        done = self.run_program(*command, "cuda" if ON_GPU else "cpu", env=env, timeout=280)
        print(program.name, "passed", *re.findall(r"Ran .*", done.stderr)[:1], flush=True)
        self.assertEqual(len(re.findall(r"Ran [1-9]", done.stderr)), size, done.stderr)
        return done

    def test_calls(self):
        self.ranks("torch_ranks.py", 2)

    def test_training(self):
        self.ranks("torch_training.py", 4 if ON_GPU else 2)

    def test_experts(self):
        self.ranks("experts_ranks.py", 3)

    @unittest.skipUnless(ON_GPU, "only the GPU's Python has transformers")
    def test_expert_parallel_example(self):
        done = self.ranks(ROOT / "contrib/examples/expert_parallel.py")
        self.assertEqual(done.stdout.count("mask [0, 0, 0, 1]"), 3, done.stdout)

    def test_faults(self):
        self.ranks("torch_faults.py")

    @unittest.skipUnless(ON_GPU, "it needs a GPU")
    def test_arrays_on_a_gpu(self):
        self.ranks("gpu_ranks.py", 2)


if __name__ == "__main__":
    if ON_GPU and not Path("/dev/nvidiactl").exists():
        skip("there is no NVIDIA GPU")
    find = "from importlib.util import find_spec as f; assert f('torch') and f('cupy')"
    if ON_GPU and subprocess.run(["python3", "-c", find], check=False).returncode:
        skip("PyTorch or CuPy is not installed")
    if not ON_GPU and not Path(sys.argv[2], "packages").exists():
        skip("the test nccl-torch-import has not downloaded PyTorch")
    main()
