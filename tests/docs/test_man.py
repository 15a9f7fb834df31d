"""Every public function has a man page that describes it, and every page renders.

usage: test_man.py GDACTL
"""

import re
import shutil
import subprocess
from pathlib import Path

from case import ROOT, ProgramCase, main, skip

HEADERS = sorted(ROOT.glob("*/include/gdactl/*.h"))
SECTIONS = ["NAME", "SYNOPSIS", "DESCRIPTION", "RETURN VALUE", "NOTES", "SEE ALSO"]
# These share the comment of the call before them. Any other that does so has been left without one.
SHARING = """
gda_block gda_block_count gda_comm_gpu gda_comm_handle_as gda_comm_pipes_as gda_comm_size
gda_host_get gda_host_put_list gda_host_put_signal gda_host_request_wait gda_host_test gda_next
gda_op_destroy gda_put_signal gda_receiving gda_recv gda_request_wait gda_test gda_warp
gda_experts_clear_mask gda_experts_destroy gda_experts_set_mask gda_norm_destroy
gda_stream_get gda_stream_put_signal
gda_window_alloc gda_window_bytes gda_window_handle gda_window_handle_as gda_window_register
""".split()


def squeezed(text):
    return " ".join(text.split())


def declarations():
    """Yields the header, name and prototype of each function, and of each macro that wraps one."""
    for header in HEADERS:
        code = re.sub(r"/\*.*?\*/", "", header.read_text(), flags=re.S)
        found = re.findall(r"^GDA_(?:API|DEVICE|ANYWHERE) ([^;{]*;)", code, re.M)
        for prototype in found + re.findall(r"^#define gda_.*", code, re.M):
            yield header.name, re.search(r"(gda_\w+)\(", prototype)[1], squeezed(prototype)


class Pages(ProgramCase):
    def setUp(self):
        super().setUp()
        self.pages = self.scratch / "man3"
        variables = (f"-DSOURCE={ROOT}", f"-DPAGES={self.pages}", "-DGDA_VERSION=1")
        self.run_program("cmake", *variables, "-P", ROOT / "contrib/cmake/HeaderPages.cmake")
        self.names = {page.stem for page in self.pages.iterdir()}

    def render(self, name):
        """Returns the page's sections, by heading."""
        env = {"MANWIDTH": "110", "LC_ALL": "C"}
        done = self.run_program("man", "--warnings", "-M", self.scratch, "3", name, env=env)
        self.assertEqual(done.stderr, "", name)
        parts = re.split(r"^([A-Z][A-Z ]*)$", done.stdout, flags=re.M)
        return dict(zip(parts[1::2], map(squeezed, parts[2::2]), strict=True))

    def test_every_function_has_its_page(self):
        names = sorted(self.names)
        paths = self.run_program("man", "-M", self.scratch, "-w", "3", *names).stdout.splitlines()
        rendered = {path: self.render(Path(path).stem) for path in set(paths)}
        pages = {name: rendered[path] for name, path in zip(names, paths, strict=True)}
        declared = list(declarations())
        self.assertIn("gda_put", [name for _, name, _ in declared])
        for header, name, prototype in declared:
            with self.subTest(name=name):
                self.assertIn(name, self.names, "write a comment right above it")
                self.assertIn(f"#include <gdactl/{header}>", pages[name]["SYNOPSIS"])
                self.assertIn(prototype, pages[name]["SYNOPSIS"])

        calls = {name: page for name, page in pages.items() if name.startswith("gda_")}
        for name, page in calls.items():
            with self.subTest(name=name):
                self.assertEqual(list(page), SECTIONS)
                named, summary = page["NAME"].split(" - ")
                self.assertIn(name, named.split(", "))
                if name != named.split(", ")[0]:
                    self.assertIn(name, SHARING, "write a comment right above it")
                self.assertRegex(summary, r"^[A-Z].{10,90}$", "start with what the call does")
                self.assertIn(summary, page["DESCRIPTION"])
                if not re.search(rf"(gda_status|void|#define) {name}\(", page["SYNOPSIS"]):
                    self.assertRegex(page["RETURN VALUE"], "^Returns ")
                others = set(re.findall(r"(\S+)\(3\)", page["SEE ALSO"]))
                self.assertEqual(others - self.names, set())
        self.assertNotIn("gda_get(", calls["gda_put"]["SYNOPSIS"])
        self.assertIn("unsigned flags;", calls["gda_window_create"]["DESCRIPTION"])
        for header in HEADERS:
            self.assertIn("#ifndef", pages[f"gdactl-{header.stem}"]["DESCRIPTION"])

    def test_prototypes_in_comments_match_the_code(self):
        text = "".join(header.read_text() for header in HEADERS)
        prototypes = re.findall(r"^ \*     (\w[^;]*;)", text, re.M)
        self.assertIn("gda_group gda_block(void);", prototypes)
        uses = "".join(f"(void){re.search(r'(gda_[a-z_]+)[(]', one)[1]};" for one in prototypes)
        source = f"#include <gdactl/device.h>\nvoid use(void) {{ {uses} }}\n" + "".join(prototypes)
        flags = ("-fsyntax-only", "-xc", f"-I{ROOT}/devkernels/include")
        self.run_program("cc", *flags, "-", input=source.replace("\n *", ""))

    def test_every_call_of_the_manual_and_the_examples_has_a_page(self):
        files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("contrib/examples/*.c*")]
        called = set(re.findall(r"\b(gda_\w+)\(", "".join(file.read_text() for file in files)))
        self.assertIn("gda_block", called)
        self.assertEqual(called - self.names, {"gda_nccl_comm"})  # which <nccl.h> declares


if __name__ == "__main__":
    if not shutil.which("man") or subprocess.run(["man", "-w", "man"], check=False).returncode:
        skip("man is not installed")
    main()
