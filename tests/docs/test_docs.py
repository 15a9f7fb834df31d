"""Runs the manual against an installed gdactl, and follows its links.

usage: test_docs.py GDACTL BUILD [PAGE...]

A page's blocks run in order, in one scratch folder with a copy of contrib, schemas and tests.

    ```sh                     is run by bash, and every command must succeed
    ```console                the same for its `$ ` lines; the others must appear in their output
    <!-- file: NAME -->       on the line before a block: saves it, for a later block to use
    <!-- needs: PROGRAM -->   on the line before a block: runs it only where that is installed
    <!-- not run: WHY -->     on the line before a block: leaves it out

Code in C, CUDA or Python needs a mark. Other blocks are ignored.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

from case import ENV, ROOT, ProgramCase, main

PAGES = [Path(name).resolve() for name in sys.argv[3:]] or [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
]
BLOCK = re.compile(
    r"(?:^ *<!-- ([a-z ]+): ([^\n]+) -->\n+)?^( *)```(\S*)\n(.*?)^\3```$", re.M | re.S
)
IN_TREE = re.compile(r"(cli|contrib|ctrl|dataplane|devkernels|schemas|tests)/[\w./-]*")


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def sources():
    for layer in ("cli", "ctrl", "dataplane", "devkernels"):
        yield from (path.read_text() for path in (ROOT / layer).rglob("*.[ch]"))


class Manual(ProgramCase):
    def install(self):
        prefix = self.scratch / "prefix"
        self.run_program("cmake", "--install", sys.argv[2], "--prefix", prefix)
        (library,) = prefix.rglob("libgdactl-dataplane.so")
        return {
            "PATH": f"{prefix}/bin:{ENV['PATH']}",
            "PKG_CONFIG_PATH": f"{library.parent}/pkgconfig",
            "LD_LIBRARY_PATH": str(library.parent),
            "CMAKE_PREFIX_PATH": str(prefix),
            "HOME": str(self.scratch),
        }

    def run_script(self, script, folder, env):
        return self.run_program(
            "bash", "-eo", "pipefail", "-c", script, cwd=folder, env=env, input="", timeout=120
        ).stdout

    def run_block(self, block, folder, env):
        """Returns whether any command ran."""
        mark, argument, indent, language, text = block.groups()
        text = re.sub(f"(?m)^{indent}", "", text)
        self.assertIn(mark, (None, "file", "needs", "not run"))
        if mark == "file":
            self.assertEqual(Path(argument).name, argument, "a file is named without a folder")
            (folder / argument).write_text(text)
        elif mark == "needs" and not shutil.which(argument):
            print(f"skipped: a block of the manual needs {argument}")
        elif mark == "not run":
            pass
        elif language in ("sh", "bash"):
            self.run_script(text, folder, env)
            return True
        elif language == "console":
            commands = re.findall(r"^\$ (.*)", text, re.M)
            printed = self.run_script("\n".join(commands), folder, env)
            for line in text.splitlines():
                if not line.startswith("$ ") and line.strip() != "...":
                    self.assertIn(line, printed)
            return True
        else:
            self.assertNotIn(language, ("c", "cpp", "cuda", "python"), "code needs a mark")
        return False

    def test_blocks(self):
        env = self.install()
        ran = 0
        for page in PAGES:
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
            for name in ("contrib", "schemas", "tests"):
                shutil.copytree(ROOT / name, folder / name)
            text = page.read_text()
            for block in BLOCK.finditer(text):
                with self.subTest(page=page.name, line=text.count("\n", 0, block.start()) + 1):
                    ran += self.run_block(block, folder, env)
        self.assertGreater(ran, 0)

    def test_links(self):
        for page in PAGES:
            for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", prose(page)):
                with self.subTest(page=page.name, link=path):
                    target = page.parent / path if path else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors(target))

    def test_readme_lists_every_page(self):
        listed = re.findall(r"\]\((docs/[^)#]*)", prose(ROOT / "README.md"))
        pages = {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md")}
        self.assertEqual(pages - set(listed), set(), "add a row to the README's table")

    def test_settings_lists_every_variable(self):
        sources = "".join(path.read_text() for path in ROOT.glob("ctrl/*/*.c"))
        variables = set(re.findall(r'"(GDA_[A-Z_]*[A-Z])"', sources))
        listed = re.findall(r"`(GDA_\w+)`", prose(ROOT / "docs/settings.md"))
        self.assertIn("GDA_TIMEOUT", variables)
        self.assertEqual(variables - set(listed), set(), "add a row to docs/settings.md")

    def test_troubleshooting_quotes_real_messages(self):
        code = re.sub(r'"\s+"', "", re.sub(r"/\*.*?\*/", "", "".join(sources()), flags=re.S))
        tables = prose(ROOT / "docs/troubleshooting.md").split("\n## ", 1)[1]
        messages = re.findall(r"`([^`]+)`", "".join(re.findall(r"^\| (`.*?) \|", tables, re.M)))
        self.assertIn("no usable GPU (…)", messages)
        for message in messages:
            pattern = '[^"\n]*'.join(map(re.escape, message.strip("…").split("…")))
            with self.subTest(message=message):
                self.assertTrue(re.search(pattern, code), "no source has this message")

    def test_named_files_and_symbols_exist(self):
        code = "".join(sources())
        code += "".join(path.read_text() for path in ROOT.glob("contrib/nccl/**/*.[ch]"))
        symbols = set(re.findall(r"\bgda_\w+", code))
        for page in PAGES:
            for quoted in re.findall(r"`([^`]+)`", prose(page)):
                with self.subTest(page=page.name, quoted=quoted):
                    self.assertEqual(set(re.findall(r"\bgda_\w*[a-z]\b", quoted)) - symbols, set())
                    if IN_TREE.fullmatch(quoted):
                        self.assertTrue((ROOT / quoted).exists())


if __name__ == "__main__":
    main()
