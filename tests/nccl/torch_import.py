"""PyTorch's build for CUDA imports with gdactl's NCCL library, and without NVIDIA's.

usage: torch_import.py GDACTL FOLDER

It downloads the wheel (about 550 MB) and keeps it unpacked in FOLDER (1.2 GB). NVIDIA's other
libraries would be several GB more, and an import calls none of them, so stubs stand in.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path

from case import ProgramCase, main, skip

SITE = Path(sys.argv[2]).resolve()
# The newest release, pinned so that a later one cannot fail an unrelated change.
PACKAGES = (
    *("torch==2.16.0", "typing-extensions==4.16.0", "nvidia-cuda-runtime==13.5.76"),
    *("sympy==1.14.0", "mpmath==1.3.0", "networkx==3.6.1", "filelock==4.7.0"),  # for training
)
NEEDED = re.compile(r"\.(py|json)$|\.so[.0-9]*$|/torch_shm_manager$")
DOWNLOAD_SECONDS = 120

PROGRAM = """
import ctypes, json, torch, torch.distributed
nccl, comm = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p()
statuses = [nccl.ncclCommInitAll(ctypes.byref(comm), 1, None)]
value, total = torch.tensor([42.0]), torch.zeros(1)
send, recv = (ctypes.c_void_p(each.data_ptr()) for each in (value, total))
statuses += [nccl.ncclAllReduce(send, recv, ctypes.c_size_t(1), 7, 0, comm, None)]
statuses += [nccl.ncclCommDestroy(comm)]
mapped = sorted({line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line})
found = torch.distributed.is_nccl_available(), statuses, total.item(), mapped
print(json.dumps([torch.__version__, *found]))
"""


def fetch():
    record = SITE / "packages"
    if record.exists() and record.read_text() == str(PACKAGES):
        return
    shutil.rmtree(SITE, ignore_errors=True)
    options = "-q", "--no-deps", "--no-cache-dir", "--only-binary", ":all:", "--retries", "1"
    with tempfile.TemporaryDirectory(dir=SITE.parent) as wheels:
        command = sys.executable, "-m", "pip", "download", *options, "--timeout", "30", "-d", wheels
        try:
            subprocess.run([*command, *PACKAGES], check=True, timeout=DOWNLOAD_SECONDS)
        except subprocess.SubprocessError:
            skip(f"pip cannot download {' '.join(PACKAGES)}")
        for wheel in Path(wheels).iterdir():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(SITE, filter(NEEDED.search, archive.namelist()))
    write_stubs(SITE / "torch/lib")
    record.write_text(str(PACKAGES))


def write_stubs(folder):
    """One library under every missing name, with every missing symbol that is not NCCL's."""
    roots = [folder / f"libtorch_{name}.so" for name in ("cuda", "global_deps", "python")]
    done = subprocess.run(["ldd", "-r", *roots], capture_output=True, text=True, check=False)
    report = done.stdout + done.stderr
    by_version = defaultdict(set)
    for name, version in re.findall(r"undefined symbol: (\w+)(?:, version (\S+))?", report):
        if not re.match("p?nccl|_?Py", name):
            by_version[version].add(name)
    source = "".join(
        f"int {name}(void) {{ return 1; }}\n" for name in set().union(*by_version.values())
    )
    (folder / "stubs.map").write_text(
        "".join(
            f"{version} {{ {'; '.join(names)}; }};\n"
            for version, names in by_version.items()
            if version
        )
    )
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-Wl,--version-script=stubs.map", "-ostubs.so"]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)
    for missing in set(re.findall(r"(\S+) => not found", report)) - {"libnccl.so.2"}:
        (folder / missing).symlink_to("stubs.so")


class Import(ProgramCase):
    def test_import(self):
        env = {"PYTHONPATH": str(SITE), "GDA_MEMORY": "host", "GDA_INTERFACE": "lo"}
        library = self.gdactl("nccl").stdout.strip()
        done = self.gdactl("nccl", "--", sys.executable, "-BSc", PROGRAM, env=env)
        version, *found = json.loads(done.stdout)
        print("PyTorch", version)
        self.assertEqual(found, [True, [0, 0, 0], 42, [library]])


if __name__ == "__main__":
    fetch()
    main()
