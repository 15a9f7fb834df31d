"""Runs clang-tidy once on each given source, with the flags of a configured build folder."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# For sources that this build leaves to another, such as the install test's.
PLAIN = ["-D_GNU_SOURCE", "-I.", "-Idevkernels/include", "-Idataplane/include", "-Ictrl/include"]
NEEDS_OPTIONAL_HEADERS = ("cuda.c", "hip.c", ".cu", "simulate.c")


def known_flags(build: Path) -> dict[Path, list[str]]:
    flags: dict[Path, list[str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        flags.setdefault(Path(entry["file"]).resolve(), words[1 : words.index("-o")])
    return flags


def cuda_flags(nvcc: str, flags: list[str]) -> list[str]:
    return [
        *("-x", "cuda", "-std=c++17", f"--cuda-path={Path(nvcc).resolve().parents[1]}"),
        *("--cuda-gpu-arch=sm_90", "--cuda-host-only", "-Wno-unknown-cuda-version"),
        *(flag for flag in flags if flag.startswith(("-I", "-D"))),
    ]


def print_new(report: str, seen: set[str]) -> None:
    """A finding in a header is reported by every source that includes it."""
    for finding in re.split(r"(?m)^(?=\S+ error: )", report):
        heading = finding.partition("\n")[0]
        if heading not in seen:
            seen.add(heading)
            print(finding, end="", flush=True)


def main() -> int:
    known = known_flags(Path(sys.argv[1]))
    nvcc = shutil.which("nvcc")
    seen: set[str] = set()

    def passes(source: str) -> bool:
        flags = known.get(Path(source).resolve())
        if source.endswith(".cu") and nvcc:
            flags = cuda_flags(nvcc, flags or PLAIN)
        elif flags is None and source.endswith(NEEDS_OPTIONAL_HEADERS):
            print(f"{source}: not linted, as its toolkit is not installed")
            return True
        command = ["clang-tidy-22", "--quiet", source, "--", *(flags or PLAIN), "-UNDEBUG"]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode:
            print_new(run.stdout or run.stderr, seen)
        return run.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(passes, sys.argv[2:]))) else 1


if __name__ == "__main__":
    sys.exit(main())
