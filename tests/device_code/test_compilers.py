"""Checks that NVRTC takes the device headers as they are, and what their calls cost a kernel.

usage: test_compilers.py NVCC LIBNVRTC CUDA_INCLUDE_FOLDER...
"""

import ctypes
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

from case import main, skip

HERE = Path(__file__).resolve().parent
OPTIONS = ["-arch=sm_90", f"-I{HERE.parents[1]}/devkernels/include"]
MAPPED = "-DGDA_DEVICE_PATHS=GDA_PATH_MAPPED"
NVCC, LIBNVRTC = sys.argv[1:3]
TOOLKIT = [f"-I{folder}{more}" for folder in sys.argv[3:] for more in ("", "/cccl")]
PROBES = HERE / "probes.cu"
HEADER = "#include <gdactl/pipes.h>\n"


def nvrtc(source, *more):
    """Returns NVRTC's status and log."""
    library = ctypes.CDLL(LIBNVRTC)
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    options = [option.encode() for option in (*OPTIONS, *more)]
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, None, None)
    array = (ctypes.c_char_p * len(options))(*options)
    status = library.nvrtcCompileProgram(program, len(options), array)
    library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    library.nvrtcGetProgramLog(program, log)
    library.nvrtcDestroyProgram(ctypes.byref(program))
    return status, log.value.decode()


def ptxas_report(*more):
    command = [NVCC, *OPTIONS, *more, "-cubin", "-Xptxas=-v", "-o", "/dev/null", PROBES]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


class Compilers(unittest.TestCase):
    def assert_lean(self, log):
        registers = [int(count) for count in re.findall(r"Used (\d+) registers", log)]
        self.assertEqual(len(registers), 3, log)
        self.assertLessEqual(max(registers), 40, log)
        # One frame for each kernel, so they call no function either.
        self.assertEqual(re.findall(r"(\d+) bytes stack frame", log), ["0"] * 3, log)

    def test_mapped_alone_is_lean_with_nvcc(self):
        self.assert_lean(ptxas_report(MAPPED))

    def test_mapped_alone_is_lean_with_nvrtc(self):
        self.assert_lean(nvrtc(PROBES.read_text(), MAPPED, "--ptxas-options=-v")[1])

    def test_nvrtc_compiles_every_path_with_no_other_header(self):
        self.assertEqual(nvrtc(PROBES.read_text()), (0, ""))

    def test_every_path_takes_64_registers_without_a_limit(self):
        log = ptxas_report()
        found = re.findall(r"Used (\d+) registers.* (\d+) bytes cumulative stack", log)
        self.assertEqual(len(found), 3, log)
        for registers, stack in found:
            self.assertLessEqual(int(registers), 64, log)
            self.assertLessEqual(int(stack), 400, log)
        self.assertEqual(set(re.findall(r"(\d+) bytes spill", log)), {"0"}, log)

    def test_nvrtc_lets_a_program_define_the_integer_types(self):
        types = "typedef long long int64_t; typedef unsigned char uint8_t;\n"
        self.assertEqual(nvrtc(types + HEADER + types), (0, ""))

    def test_nvrtc_takes_the_toolkits_headers_before_or_after(self):
        theirs = "#include <cuda/std/cstdint>\n#include <cuda_fp16.h>\n"
        for source in (theirs + HEADER, HEADER + theirs):
            self.assertEqual(nvrtc(source, *TOOLKIT), (0, ""))


if __name__ == "__main__":
    if not Path(LIBNVRTC).is_file():
        skip("the CUDA Toolkit has no NVRTC")
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # a cached program has no figures in its log
    main()
