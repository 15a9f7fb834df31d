"""Triton compiles the tests', the example's and the benchmark's kernels, which needs no GPU.

usage: ENVIRONMENT/bin/python test_compile.py GDACTL FOLDER

It downloads Triton (about 190 MB) and keeps it in FOLDER.
"""

import contextlib
import importlib
import io
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from case import ROOT, main, skip

RELEASE = "triton==3.6.0"  # PyTorch 2.11's
SITE = Path(sys.argv[2], RELEASE)
HANDLES = {"comm": "*i64", "window": "*i64", "failure": "*i64", "statuses": "*i64"}


def fetch():
    if (SITE / "complete").exists():
        return
    options = "-q", "--no-deps", "--no-cache-dir", "--no-compile", "--retries", "1", "--upgrade"
    try:
        command = sys.executable, "-m", "pip", "install", *options, "--target", SITE, RELEASE
        subprocess.run(command, check=True, timeout=120)
    except subprocess.SubprocessError:
        skip(f"pip cannot download {RELEASE}")
    (SITE / "complete").touch()


def build(module, name, types=None, constants=None, *, linked=True, mapped_only=False, **options):
    """Returns ptxas's report on a kernel. An argument of no given type is an i32."""
    import gdactl.triton as gt
    import triton
    from triton.backends.compiler import GPUTarget

    kernel = getattr(importlib.import_module(module), name)
    types = HANDLES | (types or {}) | dict.fromkeys(constants or {}, "constexpr")
    signature = {each: types.get(each, "i32") for each in kernel.arg_names}
    multiples = [i for i, kind in enumerate(signature.values()) if kind.startswith("*")]
    multiples += [i for i, each in enumerate(signature) if each in ("m", "n", "k")]
    aligned = {(i,): [["tt.divisibility", 16]] for i in multiples}
    if linked:
        options["extern_libs"] = gt.extern_libs(mapped_only=mapped_only)
    with contextlib.redirect_stdout(io.StringIO()) as report:
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        made = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    return report.getvalue() + f"{made.metadata.shared} bytes shared"


class Compile(unittest.TestCase):
    def test_every_call_compiles_with_every_path(self):
        report = build("ranks", "calls", {"memory": "*u8"})
        self.assertIn("gda_direct_post", report)
        # They share one frame, which fits a GPU's default stack.
        (stack,) = re.findall(r"(\d+) bytes cumulative stack", report)
        self.assertLessEqual(int(stack), 1024, report)

    def test_mapped_alone_calls_no_function(self):
        report = build("triton_latency", "ping_pong", mapped_only=True)
        self.assertEqual(report.count("Function properties"), 1, report)
        self.assertIn(" 0 bytes stack frame", report)

    def test_a_mistake_is_explained(self):
        for name, linked, text in (
            ("no_place", True, "places from at"),
            ("a_block", True, "must be one integer"),
            ("a_block", False, "launch this kernel with extern_libs"),
        ):
            with self.assertRaises(Exception) as caught:
                build("mistakes", name, linked=linked)
            error = caught.exception
            while error.__cause__:
                error = error.__cause__
            self.assertIn(text, str(error))

    def test_the_fused_products_keep_the_tensor_cores_pipeline(self):
        tiles = {"x": "128, 64", "w": "256, 64", "out": "128, 128"}
        types = {name: f"tensordesc<bf16[{tile}]>" for name, tile in tiles.items()}
        shape = {"SIZE": 3, "PROGRAMS": 32}
        types["memory"] = "*bf16"
        options = {"num_warps": 8, "num_stages": 4, "mapped_only": True}
        for name in "all_gather_matmul", "matmul_reduce_scatter":
            report = build("triton_fused", name, types, shape, **options)
            self.assertIn(" 0 bytes spill stores", report)
            self.assertNotIn("Performance Loss", report)
            self.assertLessEqual(int(report.split()[-3]), 227 * 1024, report)


if __name__ == "__main__":
    fetch()
    sys.path += [str(SITE), str(ROOT / "contrib/examples"), str(ROOT / "contrib/benchmarks")]
    sys.modules.update(torch=mock.Mock(), cupy=mock.Mock())  # only launching needs them
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TRITON_CACHE_DIR=cache, TRITON_DUMP_PTXAS_LOG="1")
        main()
