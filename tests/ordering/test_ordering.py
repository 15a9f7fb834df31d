"""Checks the scopes and fences of compiled device code, and that the checks catch their lack.

usage: test_ordering.py cuda|hip|cpu COMPILER [TEST...]
"""

import re
import shutil
import sys
import tempfile
import unittest
from pathlib import Path

import listing
import rules

ROOT = Path(__file__).resolve().parents[2]
PROBES = ROOT / "tests/ordering/probes.c"
KERNELS = ROOT / "devkernels/kernels.c"
DEVICE = "devkernels/include/gdactl/device/"
TARGET, COMPILER = sys.argv[1:3]

# A file, a pattern in it, what replaces that, and the rule that must then be broken.
NO_DOORBELL_FENCES = (DEVICE + "rma/mlx5_wqe.h", r"gda_arch_fence_nic\(\);", "", "doorbell")
NO_FENCES = [
    NO_DOORBELL_FENCES,
    (DEVICE + "rma/mlx5_sq.h", r"gda_arch_fence_nic\(\);", "", "a doorbell follows its requests"),
    (DEVICE + "rma/trigger_ring.h", r"gda_prepare_publish\(\);", "{}", "a trigger follows its data"),
    (DEVICE + "rma/wait.h", r"gda_arch_store_release", "gda_arch_store", "a barrier releases"),
    (DEVICE + "rma/wait.h", r"gda_arch_load_acquire", "gda_arch_load", "a barrier acquires"),
    (DEVICE + "rma/calls.h", r"gda_arch_add_release", "gda_arch_add", "a signal follows its data"),
    ("devkernels/primitives/header.h", r"gda_prepare_publish\(\);", "{}", "a header follows the staged input"),
    ("devkernels/primitives/header.h", r"gda_observe\(.*\);", "", "a header is acquired"),
]
NARROW_SCOPE = {
    "cuda": (DEVICE + "arch/cuda.h", r"\.sys\b", ".gpu", "system scope"),
    "hip": (DEVICE + "arch/atomics.h", r"__atomic_thread_fence\((\w+)\)", r'__builtin_amdgcn_fence(\1, "agent")', "fence"),
}


class Case(unittest.TestCase):
    def setUp(self):
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def mutated(self, mutations):
        shutil.copytree(ROOT / "devkernels", self.scratch / "devkernels")
        for file, pattern, replacement, _ in mutations:
            text, count = re.subn(pattern, replacement, (self.scratch / file).read_text())
            self.assertTrue(count, f"{file} has no {pattern}")
            (self.scratch / file).write_text(text)
        return self.scratch


class Gpu(Case):
    maxDiff = None

    def compile(self, root, source):
        return getattr(listing, TARGET)(COMPILER, root, source, self.scratch)

    def probe(self, root):
        functions = self.compile(root, PROBES)
        return [
            *rules.check_operations(functions),
            *rules.check_scopes(functions),
            *rules.check_rules(functions, rules.SHARED | rules.PUBLIC_CALLS),
        ]

    def assert_caught(self, mutations):
        broken = {finding.partition(":")[0] for finding in self.probe(self.mutated(mutations))}
        self.assertLessEqual({rule for *_, rule in mutations}, broken)

    def test_probes(self):
        self.assertEqual(self.probe(ROOT), [])

    def test_the_library(self):
        functions = self.compile(ROOT, KERNELS)
        wanted = rules.SHARED | rules.ALGORITHMS
        self.assertEqual([*rules.check_scopes(functions), *rules.check_rules(functions, wanted)], [])

    def test_missing_fences_are_caught(self):
        self.assert_caught(NO_FENCES)

    def test_a_narrow_scope_is_caught(self):
        self.assert_caught([NARROW_SCOPE[TARGET]])


class Cpu(Case):
    def test_the_doorbell_is_fenced(self):
        self.assertEqual(listing.cpu_doorbell(COMPILER, ROOT, PROBES), ["store", "fence"] * 2)

    def test_missing_fences_are_caught(self):
        root = self.mutated([NO_DOORBELL_FENCES])
        self.assertEqual(listing.cpu_doorbell(COMPILER, root, PROBES), ["store"] * 2)

    def test_only_the_ports_know_the_target(self):
        allowed = re.compile(r"device/(arch/\w+|transfer)\.h|reduce_copy\.h|kernels\.[ch]$")
        asking = [
            str(file.relative_to(ROOT))
            for file in (ROOT / "devkernels").rglob("*.[ch]")
            if re.search(r"\b(GDA_GPU|__CUDA\w+|__HIP\w+)\b", file.read_text())
        ]
        self.assertIn(DEVICE + "arch/arch.h", asking)
        self.assertEqual([file for file in asking if not allowed.search(file)], [])


if __name__ == "__main__":
    suite = "Cpu" if TARGET == "cpu" else "Gpu"
    unittest.main(argv=[sys.argv[0], *([f"{suite}.{name}" for name in sys.argv[3:]] or [suite])])
