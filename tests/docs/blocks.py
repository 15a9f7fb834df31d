"""Runs the manual's code blocks against an installed gdactl. A test is run as: FILE GDACTL BUILD.

    ```sh                     is run by bash, and every command must succeed
    ```console                the same for its `$ ` lines; the others must appear in their output,
                              apart from spacing, decimal figures and process ids
    <!-- file: NAME -->       on the line before a block: saves it, for a later block to use
    <!-- needs: PROGRAM -->   on the line before a block: runs it only where that is installed
    <!-- on: HOST -->         on the line before a block: runs it only in test_two_hosts.py
    <!-- not run: WHY -->     on the line before a block: leaves it out

Code in C, CUDA or Python needs a mark. Other blocks are ignored.
"""

import re
import shutil
import sys
from pathlib import Path

from case import ENV, ProgramCase

BLOCK = re.compile(
    r"(?:^ *<!-- ([a-z ]+): ([^\n]+) -->\n+)?^( *)```(\S*)\n(.*?)^\3```$", re.M | re.S
)


def without_figures(text):
    return re.sub(" +", " ", re.sub(r"\d+\.\d+|Pid +\d+", " N", text))


class BlockCase(ProgramCase):
    def install(self, prefix):
        """Returns the variables with which a user would find it."""
        self.run_program("cmake", "--install", sys.argv[2], "--prefix", prefix)
        (library,) = prefix.rglob("libgdactl-dataplane.so")
        return {
            "PATH": f"{prefix}/bin:{ENV['PATH']}",
            "PKG_CONFIG_PATH": f"{library.parent}/pkgconfig",
            "LD_LIBRARY_PATH": str(library.parent),
            "CMAKE_PREFIX_PATH": str(prefix),
            "HOME": str(prefix.parent),
        }

    def way_to(self, host):
        """Returns the words that run a command on the host, or None if this test has no such."""
        return None

    def run_script(self, script, way, folder, env):
        return self.run_program(
            *way,
            "bash",
            "-eo",
            "pipefail",
            "-c",
            script,
            cwd=folder,
            env=env,
            input="",
            timeout=120,
        ).stdout

    def run_block(self, block, folder, env):
        """Returns whether any command ran."""
        mark, argument, indent, language, text = block.groups()
        text = re.sub(f"(?m)^{indent}", "", text)
        self.assertIn(mark, (None, "file", "needs", "on", "not run"))
        way = self.way_to(argument) if mark == "on" else []
        if mark == "file":
            self.assertEqual(Path(argument).name, argument, "a file is named without a folder")
            (folder / argument).write_text(text)
        elif mark == "needs" and not shutil.which(argument):
            print(f"skipped: a block of the manual needs {argument}")
        elif mark == "not run" or way is None:
            pass
        elif language in ("sh", "bash"):
            self.run_script(text, way, folder, env)
            return True
        elif language == "console":
            commands = re.findall(r"^\$ (.*)", text, re.M)
            printed = self.run_script("\n".join(commands), way, folder, env)
            for line in text.splitlines():
                if not line.startswith("$ ") and line.strip() != "...":
                    self.assertIn(without_figures(line), without_figures(printed))
            return True
        else:
            self.assertNotIn(language, ("c", "cpp", "cuda", "python"), "code needs a mark")
        return False

    def run_page(self, page, folder, env):
        """Runs its blocks in order, and returns how many had commands."""
        text, ran = page.read_text(), 0
        for block in BLOCK.finditer(text):
            with self.subTest(page=page.name, line=text.count("\n", 0, block.start()) + 1):
                ran += self.run_block(block, folder, env)
        return ran
