"""Holds the product's sources to the layout: which folder may include which, one definition of
each struct tag, and a comment at the top of each file.

usage: layout.py [FILE...]

Run it in the repository's root. With files, it reports only what it finds in those.
"""

import os
import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

# A layer's parts, from the bottom up. A part may include itself and the parts in earlier strings,
# so those in one string are independent. "x/" is a folder without its subfolders, "./" is the
# layer's top, and "x/*" makes each file of the folder a part of its own.
ORDER = {
    "devkernels": [
        "include/gdactl/types.h",
        "include/gdactl/device/",
        "include/gdactl/device/arch/",
        "include/gdactl/device/rma/",
        "include/gdactl/",
        "launch/",
        "primitives/",
        "algorithms/* experts/",
        "bench/ ffi/",
        "./",
    ],
    "dataplane": [
        "include/gdactl/",
        "private.h",
        "base/",
        "backends/",
        "backends/gpu/",
        "bootstrap/",
        "memory/",
        "net/",
        "net/connect/",
        "net/rdma/ net/tcp/",
        "agent/ engine/",
        "rma/",
        "collectives/",
        "./",
    ],
    "ctrl": ["include/gdactl/", "files/", "topology/", "protocol/", "server/", "client/", "./"],
    "cli": [
        "common/",
        "launch/",
        "bench/ doctor/ job/ nccl/ plan/ selftest/ shell/ topology/ validate/",
        "bench/pairs/ bench/transfer/",
        "./",
    ],
    "contrib": ["nccl/include/", "nccl/include/rccl/", "nccl/ examples/ benchmarks/"],
}

# What a folder, with its subfolders, may include of the layers below. Every layer may also include
# their public headers, which are include/gdactl/*.h.
FROM_BELOW = {
    "dataplane/": ["devkernels/include/", "devkernels/launch/"],
    "ctrl/": ["dataplane/base/", "dataplane/private.h"],
    "cli/": ["dataplane/base/", "ctrl/"],  # the command links ctrl's parts statically
    "cli/bench/": ["dataplane/private.h", "devkernels/launch/", "devkernels/bench/kernels.h"],
    "cli/plan/": ["dataplane/private.h"],
    "contrib/": ["dataplane/base/"],
    "contrib/nccl/": ["dataplane/private.h", "devkernels/launch/pack.h", "ctrl/files/"],
}

# Each of these sources is a whole program, so its tags cannot meet any other's.
PROGRAMS = ("contrib/examples/", "contrib/benchmarks/")
# A target compiles only its own files of this folder, so they may define the same tags.
ARCH = "devkernels/include/gdactl/device/arch/"

C_SUFFIXES = (".c", ".h", ".cu", ".cuh")
STEPS = {
    f"{layer}/{part.removeprefix('./')}": step
    for layer, steps in ORDER.items()
    for step, parts in enumerate(steps)
    for part in parts.split()
}
SEARCHED = [".", *(part.split("include/")[0] + "include" for part in STEPS if "include/" in part)]
COMMENT_OR_LITERAL = re.compile(r"""/\*.*?\*/|//[^\n]*|("(?:\\.|[^"\\\n])*"|'\\?.')""", re.S)
INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*(.*?)[ \t]*$", re.M)
TAG = re.compile(r"\b(?:struct|union|enum)\s+(?:\w+\([^{};]*\)\s+)?(\w+)\s*\{")

Finding = tuple[str, int, str]


def part_of(file: str) -> str | None:
    folder = os.path.dirname(file)
    return next((part for part in (file, f"{folder}/", f"{folder}/*") if part in STEPS), None)


def layer_of(file: str) -> str:
    return file.split("/")[0]


def may_include(file: str, header: str) -> bool:
    own, other = part_of(file), part_of(header)
    if own is None or other is None:
        return False
    if layer_of(file) == layer_of(header):
        return STEPS[other] < STEPS[own] or (other == own and not own.endswith("*"))
    layers = list(ORDER)
    if fnmatchcase(os.path.dirname(header), "*/include/gdactl"):
        return layers.index(layer_of(header)) < layers.index(layer_of(file))
    return any(
        file.startswith(folder) and header.startswith(tuple(allowed))
        for folder, allowed in FROM_BELOW.items()
    )


def resolve(file: str, operand: str) -> str | None:
    """The file that the compiler would open, however the #include spells it."""
    beside = [os.path.dirname(file)] if operand.startswith('"') else []
    paths = (Path(folder, operand[1:-1]) for folder in beside + SEARCHED)
    return next((os.path.relpath(path.resolve()) for path in paths if path.is_file()), None)


def matches(pattern: re.Pattern[str], file: str) -> Iterator[tuple[int, str]]:
    """The line and first group of each match outside comments."""
    text = Path(file).read_text()
    code = COMMENT_OR_LITERAL.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)
    for found in pattern.finditer(code):
        yield code.count("\n", 0, found.start()) + 1, found[1]


def check_includes(file: str) -> Iterator[Finding]:
    if part_of(file) is None:
        yield file, 1, f"{os.path.dirname(file)}/ is not in the table of .ci/layout.py"
        return
    for line, operand in matches(INCLUDE, file):
        header = resolve(file, operand)
        if header is None and not operand.startswith("<"):
            yield file, line, f"{operand} names no file of the project"
        elif header is not None and not may_include(file, header):
            yield file, line, f"may not include {header}"


def check_tags(files: list[str]) -> Iterator[Finding]:
    """One file may define a tag twice, in the branches of an #if."""
    places: dict[str, dict[str, int]] = {}
    for file in files:
        for line, tag in matches(TAG, file):
            places.setdefault(tag, {})[file] = line
    for tag, lines in places.items():
        for file, line in lines.items():
            others = sorted(lines.keys() - {file})
            if others and not all(each.startswith(ARCH) for each in lines):
                yield file, line, f"the tag {tag} is also defined in {', '.join(others)}"


def check_first_comment(file: str) -> Iterator[Finding]:
    if not re.match(r'(#!.*\n)?(/\*|//|""")[\s*]*[^\s*/"]', Path(file).read_text()):
        yield file, 1, "does not start with a comment that names its job"


def check() -> Iterator[Finding]:
    files = [str(path) for layer in ORDER for path in Path(layer).rglob("*") if path.is_file()]
    for file in files:
        if file.endswith(C_SUFFIXES):
            yield from check_includes(file)
        if file.endswith((*C_SUFFIXES, ".py")):
            yield from check_first_comment(file)
    yield from check_tags(
        [file for file in files if file.endswith(C_SUFFIXES) and not file.startswith(PROGRAMS)]
    )


def main() -> int:
    if not any(map(os.path.isdir, ORDER)):
        sys.exit("layout.py: run it in the repository's root")
    wanted = set(map(os.path.relpath, sys.argv[1:]))
    findings = sorted(finding for finding in check() if not wanted or finding[0] in wanted)
    for file, line, message in findings:
        print(f"{file}:{line}: {message}")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
