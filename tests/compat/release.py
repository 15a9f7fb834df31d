"""Builds a release from git's history, to be compared with this tree.

Each test file is run as: FILE GDACTL BUILD COMMIT. The release is built once, without optimisation
or GPUs, and is kept in BUILD/tests/compat.
"""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from case import ENV, ROOT, ProgramCase, skip

BUILD, COMMIT = Path(sys.argv[2]), sys.argv[3]
NIC_MODEL = {"LD_LIBRARY_PATH": f"{BUILD}/nic", "HWLOC_FSROOT": f"{BUILD}/nic"}
CMAKE_FLAGS = "-DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS_DEBUG=-O0 -DGDA_CUDA=OFF -DGDA_HIP=OFF"

ENV.pop("LD_LIBRARY_PATH", None)
ENV.update(GDA_MEMORY="host", GDA_INTERFACE="lo", GDA_TIMEOUT="60s")


@dataclass
class Tree:
    source: Path
    build: Path

    @property
    def gdactl(self):
        return self.build / "bin/gdactl"

    @property
    def includes(self):
        folders = [*self.source.glob("*/include"), self.source / "contrib/nccl/include"]
        return [f"-I{folder}" for folder in folders]

    @property
    def libraries(self):
        names = ("gdactl-nccl/libnccl.so", "libgdactl-ctrl.so", "libgdactl-dataplane.so")
        return [self.build / "lib" / name for name in names]


def output(*command, **more):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **more)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def build_release():
    git = ("git", "-C", ROOT)
    if not shutil.which("git") or subprocess.call([*git, "cat-file", "-e", COMMIT]):
        skip(f"the release {COMMIT[:7]} comes from git's history, which is not here")
    folder = BUILD / "tests/compat" / COMMIT
    tree = Tree(folder / "source", folder / "build")
    if not (folder / "built").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        output(*git, "archive", "--prefix=source/", "-o", folder / "source.tar", COMMIT)
        output("tar", "-xf", "source.tar", cwd=folder)
        output("cmake", "-S", tree.source, "-B", tree.build, *CMAKE_FLAGS.split(), "-DGDA_TESTS=0")
        output("cmake", "--build", tree.build, "--target", "gdactl", "gdactl-nccl")
        (folder / "built").touch()
    return tree


OLD, NEW = build_release(), Tree(ROOT, BUILD)


class Case(ProgramCase):
    def manual_files(self, suffix):
        """Saves the files that the released manual shows, as PAGE-NAME."""
        marked = rf"(?ms)^<!-- file: (\S+{re.escape(suffix)}) -->\n```\w*\n(.*?)^```$"
        paths = []
        for page in sorted(OLD.source.glob("docs/*.md")):
            for name, text in re.findall(marked, page.read_text()):
                paths.append(self.scratch / f"{page.stem}-{name}")
                paths[-1].write_text(text)
        self.assertTrue(paths)
        return paths

    def job_file(self, **keys):
        path = self.scratch / "job.yaml"
        path.write_text(json.dumps(keys, default=str))
        return path
