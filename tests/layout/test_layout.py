"""Each rule of .ci/layout.py catches a made-up violation. The lint applies them to the real tree.

usage: test_layout.py SCRIPT
"""

import sys
import tempfile
from pathlib import Path

from case import ProgramCase, main

COMMENT = "/* Made up. */\n"

ALLOWED = [
    ("dataplane/net/a.c", "dataplane/net/b.h"),
    ("dataplane/net/a.c", "dataplane/base/b.h"),
    ("dataplane/a.c", "dataplane/collectives/b.h"),
    ("dataplane/net/a.c", "devkernels/launch/b.h"),
    ("dataplane/net/a.c", "devkernels/include/gdactl/device/rma/b.h"),
    ("devkernels/algorithms/a.h", "devkernels/primitives/b.h"),
    ("devkernels/a.c", "devkernels/algorithms/b.h"),
    ("devkernels/include/gdactl/device/a.h", "devkernels/include/gdactl/types.h"),
    ("ctrl/client/a.c", "dataplane/base/b.h"),
    ("ctrl/client/a.c", "dataplane/include/gdactl/b.h"),
    ("cli/job/a.c", "ctrl/topology/b.h"),
    ("ctrl/client/a.c", "dataplane/private.h"),
    ("cli/bench/a.c", "dataplane/private.h"),
    ("cli/bench/a.c", "devkernels/launch/b.h"),
    ("contrib/nccl/a.c", "dataplane/private.h"),
]
REFUSED = [
    # Against the order within a layer, or between independent parts.
    ("dataplane/base/a.c", "dataplane/net/b.h"),
    ("dataplane/net/a.c", "dataplane/b.h"),
    ("dataplane/include/gdactl/a.h", "dataplane/base/b.h"),
    ("devkernels/include/gdactl/device/arch/a.h", "devkernels/include/gdactl/device/rma/b.h"),
    ("devkernels/include/gdactl/device/a.h", "devkernels/include/gdactl/device.h"),
    ("devkernels/algorithms/a.h", "devkernels/algorithms/b.h"),
    ("cli/job/a.c", "cli/bench/b.h"),
    ("cli/bench/a.c", "cli/job/b.h"),
    # A layer above, or none.
    ("devkernels/a.c", "dataplane/base/b.h"),
    ("dataplane/a.c", "ctrl/include/gdactl/b.h"),
    ("cli/a.c", "contrib/nccl/include/b.h"),
    ("cli/a.c", "tests/support/b.h"),
    # What a layer below keeps to itself.
    ("dataplane/a.c", "devkernels/primitives/b.h"),
    ("dataplane/a.c", "devkernels/b.h"),
    ("ctrl/client/a.c", "dataplane/b.h"),
    ("ctrl/client/a.c", "devkernels/include/gdactl/device/rma/b.h"),
    ("cli/job/a.c", "dataplane/private.h"),
    ("cli/job/a.c", "devkernels/launch/b.h"),
    ("contrib/nccl/a.c", "ctrl/client/b.h"),
    ("contrib/examples/a.c", "dataplane/private.h"),
]


class Layout(ProgramCase):
    def check(self, files, wanted, *args, first=COMMENT):
        root = Path(tempfile.mkdtemp(dir=self.scratch))
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(first + text)
        with self.subTest(files=files):
            command = (sys.executable, "-B", sys.argv[1], *args)
            done = self.run_program(*command, cwd=root, status=1 if wanted else 0)
            self.assertEqual(done.stdout.splitlines(), wanted)

    def test_what_the_order_allows(self):
        for file, header in ALLOWED:
            self.check({file: f'#include <stdio.h>\n#include "{header}"\n', header: ""}, [])

    def test_what_it_refuses(self):
        for file, header in REFUSED:
            files = {file: f'#include "{header}"\n', header: ""}
            self.check(files, [f"{file}:2: may not include {header}"])

    def test_no_spelling_slips_by(self):
        file, header = "dataplane/base/a.c", "dataplane/net/b.h"
        for line in (
            '#include "../net/b.h"',
            '#include "dataplane/base/../net/b.h"',
            "#include <dataplane/net/b.h>",
            "#include <../net/b.h>",
            ' #  include/* why */"dataplane/net/b.h" // why',
        ):
            files = {file: line, header: "", "dataplane/include/gdactl/c.h": ""}
            self.check(files, [f"{file}:2: may not include {header}"])
        header = "ctrl/include/gdactl/b.h"
        files = {file: "#include <gdactl/b.h>", header: ""}
        self.check(files, [f"{file}:2: may not include {header}"])
        for operand in ("HEADER", '"elsewhere.h"'):
            wanted = [f"{file}:2: {operand} names no file of the project"]
            self.check({file: f"#include {operand}"}, wanted)

    def test_unknown_folders(self):
        for folder in ("dataplane/new/", "dataplane/base/new/", "cli/new/"):
            wanted = [f"{folder}a.c:1: {folder} is not in the table of .ci/layout.py"]
            self.check({f"{folder}a.c": ""}, wanted)

    def test_a_tag_is_defined_once(self):
        first = {"cli/a.c": "struct twin {\n};"}
        wanted = [
            "cli/a.c:2: the tag twin is also defined in dataplane/b.h",
            "dataplane/b.h:2: the tag twin is also defined in cli/a.c",
        ]
        for text in (
            "static const struct twin\n{",
            "typedef union twin {",
            "struct __attribute__((packed)) twin {",
        ):
            self.check(first | {"dataplane/b.h": text}, wanted)
        uses = "struct twin; /* struct twin { */ struct twin make(void) { return (struct twin){}; }"
        self.check(first | {"dataplane/b.h": uses, "contrib/examples/c.c": "struct twin {"}, [])
        arch = "devkernels/include/gdactl/device/arch"
        self.check({f"{arch}/cpu.h": "struct twin {", f"{arch}/gpu.h": "struct twin {"}, [])

    def test_a_file_starts_with_a_comment(self):
        for file, text in (
            ("cli/a.c", "#include <stdio.h>\n/* Late. */"),
            ("cli/a.h", "/* */"),
            ("devkernels/a.cu", ""),
            ("contrib/nccl/a.py", "import sys"),
        ):
            wanted = [f"{file}:1: does not start with a comment that names its job"]
            self.check({file: text}, wanted, first="")
        self.check({"cli/a.c": "/*\n * A job.\n */", "cli/a.py": '"""A job."""'}, [], first="")

    def test_only_the_given_files_are_reported(self):
        files = {"cli/a.c": '#include "gone.h"', "cli/b.c": ""}
        self.check(files, [], "cli/b.c")
        self.check(files, ['cli/a.c:2: "gone.h" names no file of the project'], "./cli/a.c")


main()
