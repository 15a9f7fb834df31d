"""A release's programs on this tree's libraries: as they were built, and compiled again."""

import re
import shutil
import sys
import unittest
from pathlib import Path

import abi
from case import skip
from release import NEW, NIC_MODEL, OLD, Case, output

EXAMPLES = OLD.source / "contrib/examples"
DEVICE_CALLS = Path(__file__).with_name("device_calls.c")
PATHS = ["mapped", "tcp", "copy", "verbs", "direct"]
# Only kernels see these structs, so they are promised as source alone.
KERNELS_ONLY = re.compile(r"gda_(channel|place|list|group|links|watch)\b")


def device_layout(tree):
    macros = output("cc", "-E", "-dM", *tree.includes, "-", input="#include <gdactl/dataplane.h>")
    return int(re.search(r"#define GDA_LAYOUT (\d+)", macros)[1])


SAME_LAYOUT = device_layout(OLD) == device_layout(NEW)


class Interface(Case):
    def test_symbols_keep_their_libraries_and_versions(self):
        def exported(library):
            names = re.findall(r"(?m)^\S+", output("nm", "-DP", "--defined-only", library))
            return {name.replace("@@", "@") for name in names if "GDACTL_PRIVATE" not in name}

        for old, new in zip(OLD.libraries, NEW.libraries, strict=True):
            with self.subTest(old.name):
                self.assertTrue(exported(old))
                self.assertEqual(exported(old) - exported(new), set())

    def test_values_and_structs(self):
        """The release's own abi.txt, since this tree's can be rewritten."""

        def promises(lines):
            for kind, name, number in (line.split() for line in lines if line[:6] != "symbol"):
                if name.startswith("gda_dev_"):
                    if SAME_LAYOUT:  # their private fields may be renamed
                        yield kind, name.split(".")[0], number
                elif not KERNELS_ONLY.match(name):
                    may_grow = kind == "size" and f"offset {name}.struct_size 0" in lines
                    yield kind, name, None if may_grow else number

        old = set(promises((OLD.source / "tests/install/abi.txt").read_text().splitlines()))
        self.assertTrue(old)
        self.assertEqual(old - set(promises(list(abi.layouts()))), set())

    def test_the_layout_never_goes_back(self):
        self.assertGreaterEqual(device_layout(NEW), device_layout(OLD))


class Programs(Case):
    """Compiled again, against this tree's headers."""

    tree = NEW
    kernels_run = True

    def compile(self, source, compiler="cc"):
        """Links to the tree's libraries with no run path, so that the environment picks them."""
        program = self.scratch / source.stem
        flags = ["-D_GNU_SOURCE", "-Werror=implicit", "-Werror=incompatible-pointer-types"]
        libraries = ["-pthread", "-Wl,--as-needed", *self.tree.libraries]
        self.run_program(compiler, *flags, *self.tree.includes, source, *libraries, "-o", program)
        return program

    def launch(self, ranks, *command, env=None, status=0, **settings):
        """Runs it on this tree's libraries, and returns all that it printed."""
        folders = [
            *(str(library.parent) for library in NEW.libraries),
            NIC_MODEL["LD_LIBRARY_PATH"],
        ]
        env = NIC_MODEL | {"LD_LIBRARY_PATH": ":".join(folders)} | (env or {})
        if ranks:
            job = self.job_file(ranks=ranks, command=command, dataplane=settings)
            command = NEW.gdactl, "run", job
        done = self.run_program(*command, env=env, status=status, timeout=120)
        return done.stdout + done.stderr

    def check_kernel(self, ranks, source, wanted):
        printed = self.launch(ranks, self.compile(source), status=0 if self.kernels_run else 1)
        self.assertIn(wanted if self.kernels_run else "rebuild", printed)

    def test_device_calls_on_every_path(self):
        program = self.compile(DEVICE_CALLS)
        if not self.kernels_run:
            self.assertRegex(self.launch(1, program), "GDA_ERR_LAYOUT: .*rebuild")
            return
        for path in PATHS:
            with self.subTest(path):
                # Ranks 0 and 1 are a team, and reach rank 2 on the path.
                settings = {"path": f"mapped,{path}", "team-size": 3 if path == "mapped" else 2}
                printed = self.launch(3, program, **settings)
                self.assertEqual(
                    dict(re.findall(r"\[(\d)\] passed on (\w+)", printed)),
                    {"0": "mapped", "1": path, "2": path},
                )

    def test_examples(self):
        self.check_kernel(2, EXAMPLES / "ping_pong.c", "rank 0 received 2000,")
        program = self.compile(EXAMPLES / "cache_pages.c")
        self.assertIn("arrived, with 0 wrong words", self.launch(2, program))

    def test_the_manuals_programs(self):
        wanted = {
            "api-pages": "page 1 from rank 0: hello",
            "collectives-sum": "the mean rank is 0.5",
            "install-hello": "rank 1 of 2",
            "nccl-sum": "42",
        }
        for source in self.manual_files(".c"):
            with self.subTest(source.name):
                if "main(" not in source.read_text():
                    self.run_program("cc", "-fsyntax-only", *self.tree.includes, source)
                elif "gda_comm_handle" in source.read_text():
                    self.check_kernel(2, source, "rank 0 received 512")
                else:
                    self.assertIn(wanted.get(source.stem, ""), self.launch(2, self.compile(source)))

    def test_the_dataplane_alone(self):
        program = self.compile(OLD.source / "tests/install/app/threads.c")
        self.assertIn("300009 of 300009 are right", self.launch(None, program))

    def test_nccl(self):
        program = self.compile(OLD.source / "tests/nccl/program.c")
        env = {"GDA_INTERFACE": "", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "INFO"}
        printed = self.launch(None, program, env=env)
        self.assertEqual(len(re.findall("rank [01] has 42", printed)), 2, printed)
        self.assertIn("INFO", printed)
        env["NCCL_SOCKET_IFNAME"] = "=none"
        self.assertIn("NCCL_SOCKET_IFNAME", self.launch(None, program, env=env, status=1))

    @unittest.skipUnless(shutil.which("mpicc"), "mpicc")
    def test_the_mpi_example(self):
        """As a job of one rank, which needs no mpirun."""
        program = self.compile(EXAMPLES / "with_mpi.c", "mpicc")
        env = {"OMPI_MCA_btl": "self", "OMPI_MCA_ess_singleton_isolated": "1"}
        self.assertIn("rank 0 of 1 has 0 wrong sums", self.launch(None, program, env=env))


class Binaries(Programs):
    """Built with the release's headers and libraries. A new GDA_LAYOUT must refuse its kernels."""

    tree = OLD
    kernels_run = SAME_LAYOUT


class Cuda(Case):
    @unittest.skipUnless(shutil.which("nvcc"), "nvcc")
    def test_examples_compile(self):
        for source in (EXAMPLES / "ping_pong.c", *EXAMPLES.glob("*.cu")):
            with self.subTest(source.name):
                flags = "-x cu -std=c++17 -arch=sm_90 -ptx -G -o out.ptx".split()
                self.run_program("nvcc", *flags, *NEW.includes, source, cwd=self.scratch)


result = unittest.main(argv=sys.argv[:1] + sys.argv[4:], exit=False).result
if result.wasSuccessful() and result.skipped:
    skip(f"the rest passed, but there is no {' or '.join({tool for _, tool in result.skipped})}")
sys.exit(not result.wasSuccessful())
