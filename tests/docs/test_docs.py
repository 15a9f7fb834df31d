"""Runs the manual against an installed gdactl, and follows its links.

usage: test_docs.py GDACTL BUILD [PAGE...]

A page's blocks run in order, in one scratch folder with a copy of contrib, schemas and tests.
blocks.py says how to mark them.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

from blocks import BLOCK, BlockCase
from case import ROOT, main

PAGES = [Path(name).resolve() for name in sys.argv[3:]] or [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
]
IN_TREE = re.compile(r"(cli|contrib|ctrl|dataplane|devkernels|schemas|tests)/[\w./-]*")


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def sources():
    for layer in ("cli", "ctrl", "dataplane", "devkernels"):
        yield from (path.read_text() for path in (ROOT / layer).rglob("*.[ch]"))


class Manual(BlockCase):
    def test_blocks(self):
        env = self.install(self.scratch / "gdactl")
        ran = 0
        for page in PAGES:
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
            for name in ("contrib", "schemas", "tests"):
                shutil.copytree(ROOT / name, folder / name)
            ran += self.run_page(page, folder, env)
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
