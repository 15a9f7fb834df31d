"""What the Python tests share. Each test file is run as: FILE GDACTL [MORE...]."""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GDACTL = sys.argv[1]
AMBIENT = ("GDA_", "CUDA_", "HIP_", "ROCR_", "HWLOC_", "GPU_DEVICE_", "COLUMNS")
ENV = {name: value for name, value in os.environ.items() if not name.startswith(AMBIENT)}


def skip(why):
    strict = os.environ.get("GDA_TEST_STRICT") == "1"
    print("failed, as GDA_TEST_STRICT allows no skips:" if strict else "skipped:", why)
    sys.exit(1 if strict else 77)


def main():
    unittest.main(argv=sys.argv[:1])


class ProgramCase(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.scratch = Path(folder.name)

    def run_program(self, program, *args, status=0, env=None, **more):
        done = subprocess.run(
            [program, *map(str, args)],
            capture_output=True,
            encoding="utf-8",
            env=ENV | (env or {}),
            check=False,
            **more,
        )
        self.assertEqual(done.returncode, status, f"{args}\n{done.stdout[-2000:]}{done.stderr}")
        self.assertNotIn("Sanitizer", done.stderr)
        return done

    def gdactl(self, *args, **more):
        return self.run_program(GDACTL, *args, **more)
