"""Runs gdactl for the topology tests. Each test file is run as: FILE GDACTL [PROBE]."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

FILES = Path(__file__).resolve().parent / "files"
ROOT = FILES.parents[2]
GDACTL = sys.argv[1]
AMBIENT = ("GDA_", "CUDA_", "HIP_", "ROCR_", "HWLOC_", "GPU_DEVICE_")
ENV = {name: value for name, value in os.environ.items() if not name.startswith(AMBIENT)}


def skip(why):
    strict = os.environ.get("GDA_TEST_STRICT") == "1"
    print("failed, as GDA_TEST_STRICT allows no skips:" if strict else "skipped:", why)
    sys.exit(1 if strict else 77)


def main():
    unittest.main(argv=sys.argv[:1])


def uses(host):
    """The names of each GPU's NICs."""
    names = {nic["id"]: nic["name"] for nic in host["nics"]}
    return [[names[nic] for nic in gpu["assigned"]] for gpu in host["gpus"]]


def nearest(host):
    return [gpu["nearest"]["path"] for gpu in host["gpus"]]


class Case(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.scratch = Path(folder.name)
        self.made = 0

    def fresh(self):
        self.made += 1
        return self.scratch / str(self.made)

    def write(self, content):
        path = self.fresh()
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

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

    def show(self, *args, **more):
        return self.gdactl("topology", "show", *args, **more)

    def hosts(self, *args, **more):
        document = json.loads(self.show("--format", "json", *args, **more).stdout)
        self.assertEqual(document["version"], 1)
        return document["hosts"]

    def host(self, *args, **more):
        (only,) = self.hosts(*args, **more)
        return only

    def read(self, content, *args):
        return self.host("--file", self.write(content), *args)

    def edit(self, text, old, new):
        self.assertIn(old, text)
        return text.replace(old, new)

    def check_round_trip(self, *args):
        written = self.show("--format", "yaml", *args).stdout
        path = self.write(written)
        self.assertEqual(self.hosts("--file", path), self.hosts(*args))
        self.assertEqual(self.show("--file", path, "--format", "yaml").stdout, written)
        return written
