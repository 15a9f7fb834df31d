"""Checks the scopes and fences of compiled device code, and that the checks catch their lack.

usage: test_ordering.py cuda|hip|cpu COMPILER [TEST...]
BUILT_KERNELS may name the folder of the library's kernels in a build with GDA_GPU_CHECKS_ONLY.
"""

import os
import re
import shutil
import sys
import tempfile
import unittest
from collections import namedtuple
from pathlib import Path

import listing
import rules

ROOT = Path(__file__).resolve().parents[2]
PROBES = ROOT / "tests/ordering/probes.c"
TWO_SHOT = ROOT / "tests/ordering/two_shot.c"
KERNELS = Path("devkernels/kernels.c")
DEVICE = "devkernels/include/gdactl/device/"
TARGET, COMPILER = sys.argv[1:3]

# A file, a pattern in it, what replaces that, and the start of the finding that must follow.
Mutation = namedtuple("Mutation", "file pattern replacement finding")
RMA, HEADER = DEVICE + "rma/", "devkernels/primitives/header.h"
NIC_FENCE, PUBLISH = r"gda_mlx5_fence\(\S*on_gpu\);", r"gda_prepare_publish\(\);"
NO_DOORBELL_FENCES = Mutation(RMA + "mlx5_wqe.h", NIC_FENCE, "", "doorbell: is")
NO_FENCES = [
    NO_DOORBELL_FENCES,
    Mutation(
        RMA + "mlx5_sq.h",
        NIC_FENCE,
        "{}",
        "a doorbell follows its WQEs: there is no release in gda_sq_commit",
    ),
    Mutation(RMA + "trigger_ring.h", PUBLISH, "{}", "a trigger follows its data: there is no"),
    Mutation(RMA + "barrier.h", "gda_arch_store_release", "gda_arch_store", "a barrier releases"),
    Mutation(RMA + "barrier.h", r"gda_observe\(.*\);", "", "a barrier acquires"),
    Mutation(RMA + "calls.h", "gda_arch_add_release", "gda_arch_add", "a signal follows its data"),
    Mutation(HEADER, PUBLISH, "{}", "a header follows the staged input"),
    Mutation(HEADER, r"gda_observe\(.*\);", "", "a header is acquired"),
]
NARROW_SCOPE = {
    "cuda": Mutation(DEVICE + "arch/cuda.h", r"\.sys\b", ".gpu", "system scope"),
    "hip": Mutation(
        DEVICE + "arch/atomics.h",
        r"__atomic_thread_fence\((\w+)\)",
        r'__builtin_amdgcn_fence(\1, "agent")',
        "fence: is",
    ),
}
MISPLACED_FENCES = [
    Mutation(
        RMA + "trigger_ring.h",
        rf"(?s){PUBLISH}(.*gda_ring_fill\(ring.*?;)",
        r"{}\1 gda_prepare_publish();",
        "a trigger follows its data: in",
    ),
    Mutation(
        HEADER,
        r"(?s)(gda_status status = gda_packets_receive.*?)(gda_observe\(.*?;)",
        r"\2 \1",
        "a header is acquired: in",
    ),
]
NO_OUTPUT_RELEASE = Mutation(
    "devkernels/algorithms/two_shot.h",
    r": GDA_RELEASE",
    ": GDA_READS_DONE",
    "two-shot releases its output",
)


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

    def findings(self, root, source=PROBES):
        if (root, source) == (ROOT, KERNELS) and (built := os.environ.get("BUILT_KERNELS")):
            functions = getattr(listing, f"built_{TARGET}")(COMPILER, Path(built), self.scratch)
        else:
            functions = getattr(listing, TARGET)(COMPILER, root, root / source, self.scratch)
        own_rules = rules.PUBLIC_CALLS if source == PROBES else rules.ALGORITHMS
        found = list(rules.check_rules(functions, rules.SHARED | own_rules))
        if source == PROBES:
            found += rules.check_operations(functions)
        # AMD's accesses name no scope: a narrow one shows as a missing release or acquire.
        if TARGET == "cuda":
            found += rules.check_scopes(functions)
        return found

    def assert_caught(self, mutations, source=PROBES):
        found = self.findings(self.mutated(mutations), source)
        for mutation in mutations:
            self.assertTrue(
                any(each.startswith(mutation.finding) for each in found), (mutation, found)
            )
        return found

    def test_probes(self):
        self.assertEqual(self.findings(ROOT), [])

    def test_the_library(self):
        self.assertEqual(self.findings(ROOT, KERNELS), [])

    def test_missing_fences_are_caught(self):
        self.assert_caught(NO_FENCES)

    def test_a_narrow_scope_is_caught(self):
        self.assert_caught([NARROW_SCOPE[TARGET]])


class Cuda(Gpu):
    """These have only the quicker compiler. Most test the rules' own logic."""

    def test_dispatch_combine_and_norm(self):
        source = ROOT / "devkernels/experts/kernels.c"
        functions = listing.cuda(COMPILER, ROOT, source, self.scratch)
        found = *rules.check_rules(functions, rules.EXPERTS), *rules.check_scopes(functions)
        self.assertEqual(found, ())

    def test_misplaced_fences_are_caught(self):
        self.assert_caught(MISPLACED_FENCES)

    def test_a_missing_release_in_an_algorithm_is_caught(self):
        found = self.assert_caught([NO_OUTPUT_RELEASE], TWO_SHOT)
        self.assertFalse([each for each in found if each.startswith("two-shot releases its input")])


class Cpu(Case):
    def test_the_doorbell_is_fenced(self):
        self.assertEqual(listing.cpu_doorbell(COMPILER, ROOT, PROBES), ["store", "fence"] * 2)

    def test_missing_fences_are_caught(self):
        root = self.mutated([NO_DOORBELL_FENCES])
        self.assertEqual(listing.cpu_doorbell(COMPILER, root, PROBES), ["store", "store", "fence"])

    def test_only_an_arch_knows_the_target(self):
        # The collectives and the experts each have one file that picks the target's inner loops.
        allowed = re.compile(
            r"device/arch/\w+\.h|gdactl/types\.h|reduce_copy\.h|experts/lanes\.h|kernels\.[ch]$"
        )
        asking = [
            str(file.relative_to(ROOT))
            for file in (ROOT / "devkernels").rglob("*.[ch]")
            if re.search(r"\b(GDA_GPU|__CUDA\w+|__HIP\w+)\b", file.read_text())
        ]
        self.assertIn(DEVICE + "arch/arch.h", asking)
        self.assertEqual([file for file in asking if not allowed.search(file)], [])


if __name__ == "__main__":
    suite = {"cpu": "Cpu", "cuda": "Cuda", "hip": "Gpu"}[TARGET]
    unittest.main(argv=[sys.argv[0], *([f"{suite}.{name}" for name in sys.argv[3:]] or [suite])])
