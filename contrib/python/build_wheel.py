"""pip's build back end: packs the Python package and an installation of gdactl into one wheel.

With the setting build=FOLDER it takes a finished CMake build, and compiles nothing.
"""

import base64
import hashlib
import os
import re
import shlex
import subprocess
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CARRIED = "bin/gdactl", "include/**/*", "lib*/**/*", "share/gdactl/**/*"
ENTRY_POINTS = """[console_scripts]
gdactl = gdactl.__main__:main
[torch.distributed.backends]
gdactl = _gdactl_torch:register
[torch.backends]
gdactl = _gdactl_torch:register
"""

Entry = tuple[str, bytes, int]  # name, contents, mode


def cmake(*words: str | Path) -> None:
    subprocess.run(["cmake", *words], check=True)


def compile_project(build: Path) -> None:
    flags = shlex.split(os.environ.get("CMAKE_ARGS", ""))
    cmake("-S", ROOT, "-B", build, "-DGDA_TESTS=OFF", "-DCMAKE_INSTALL_LIBDIR=lib", *flags)
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
    cmake("--build", build, "--parallel", jobs)


def installed_files(prefix: Path) -> Iterator[Entry]:
    """A wheel has no links, and a library under two names could be loaded twice. So each is stored
    under its SONAME, and its plain name is a script that sends the linker there."""
    for path in sorted(path for pattern in CARRIED for path in prefix.glob(pattern)):
        name = f"gdactl/{path.relative_to(prefix)}"
        if path.is_symlink() and path.suffix == ".so":
            yield name, f"INPUT({path.readlink()})\n".encode(), 0o644
        elif path.is_file() and not re.search(r"\.so\.\d+\.", path.name):
            yield name, path.read_bytes(), path.stat().st_mode & 0o777


def package_files() -> Iterator[Entry]:
    for path in sorted([*HERE.glob("gdactl/*.py"), HERE / "gdactl/py.typed", *HERE.glob("_*.py")]):
        yield str(path.relative_to(HERE)), path.read_bytes(), 0o644


def write_wheel(folder: Path, version: str, summary: str, entries: list[Entry]) -> str:
    tag = "py3-none-" + re.sub(r"\W", "_", sysconfig.get_platform())
    name, info = f"gdactl-{version}-{tag}.whl", f"gdactl-{version}.dist-info"
    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: gdactl\nVersion: {version}\n"
        f"Summary: {summary}\nLicense: Apache-2.0\nRequires-Python: >=3.10\n",
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: gdactl\nRoot-Is-Purelib: false\nTag: {tag}\n",
        "LICENSE": (ROOT / "LICENSE").read_text(),
        "entry_points.txt": ENTRY_POINTS,
    }
    entries = entries + [(f"{info}/{file}", text.encode(), 0o644) for file, text in texts.items()]
    record = f"{info}/RECORD,,\n"
    for file, contents, _ in entries:
        digest = base64.urlsafe_b64encode(hashlib.sha256(contents).digest()).rstrip(b"=")
        record += f"{file},sha256={digest.decode()},{len(contents)}\n"
    with zipfile.ZipFile(folder / name, "w") as wheel:
        for file, contents, mode in [*entries, (f"{info}/RECORD", record.encode(), 0o644)]:
            member = zipfile.ZipInfo(file)
            member.external_attr = (0o100000 | mode) << 16
            wheel.writestr(member, contents, zipfile.ZIP_DEFLATED)
    return name


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    given = (config_settings or {}).get("build")
    with tempfile.TemporaryDirectory() as scratch:
        build, prefix = Path(given or f"{scratch}/build"), Path(scratch, "prefix")
        if not given:
            compile_project(build)
        cmake("--install", build, "--prefix", prefix, "--strip")
        if not (prefix / "bin/gdactl").exists():
            raise SystemExit(f"{build} was configured without GDA_TOOLS, which Python needs")
        cache = (build / "CMakeCache.txt").read_text()
        project = dict(re.findall(r"^CMAKE_PROJECT_(\w+):STATIC=(.*)", cache, re.M))
        entries = [*package_files(), *installed_files(prefix)]
    return write_wheel(Path(wheel_directory), project["VERSION"], project["DESCRIPTION"], entries)
