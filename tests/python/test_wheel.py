"""Packs a build into a wheel, installs it in a fresh environment, and uses what it carries.

usage: test_wheel.py ENVIRONMENT/bin/gdactl BUILD

The environment is left for the other tests. It takes pip and NumPy from the system.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from case import ENV, GDACTL, ROOT, ProgramCase, main

PYTHON = Path(GDACTL).with_name("python")
PIP = PYTHON, "-m", "pip", "-q", "--no-cache-dir", "--disable-pip-version-check"
REPAIR_TOOLS = "auditwheel==6.8.2", "patchelf==0.19.3.0"
PROGRAM = """
#include <gdactl/ctrl.h>
#include <gdactl/device.h>
#include <nccl.h>
%s
int main(void)
{
    gda_comm *comm;
    int version;
    return gda_job_join(NULL, &comm) || gda_job_leave(comm) || ncclGetVersion(&version);
}
"""
DESCRIBE = """
import ctypes, json, gdactl
from gdactl import _errors as e, _library as c
facts = {"sizeof(gda_job_id)": c.JOB_ID_BYTES, "GDA_REDUCE_ORDER_TREE": c.REDUCE_ORDER_TREE}
for tag, struct in ("gda_job_options", c.JobOptions), ("gda_transfer", c.Transfer):
    for name, kind in struct._fields_:
        facts[f"offsetof({tag}, {name})"] = getattr(struct, name).offset
        facts[f"sizeof(({tag} *)0)->{name}"] = ctypes.sizeof(kind)
facts["GDA_PATH_MAPPED"] = c.MAPPED_PATH
facts["GDA_PATH_VERBS"], facts["GDA_PATH_DIRECT"] = c.RDMA_PATHS
for name in "REDUCE_SCATTER ALL_REDUCE ALL_GATHER BROADCAST REDUCE ALL_TO_ALL".split():
    facts["GDA_FUNC_" + name] = getattr(c, name)
facts["sizeof(gda_transfer)"] = ctypes.sizeof(c.Transfer)
for names in c.TYPES, c.OPS, [f"memory_{each or 'auto'}" for each in c.MEMORIES]:
    for number, name in enumerate(names):
        facts["GDA_" + name.replace("fnuz", "_fnuz").removesuffix("fn").upper()] = number
for number, kind in e.BY_STATUS.items():
    facts["GDA_ERR_" + kind.__name__[:-5].replace("TimedOut", "timeout").upper()] = number
print(json.dumps([str(gdactl.PREFIX), gdactl.__version__, facts]))
"""


class Wheel(ProgramCase):
    @classmethod
    def setUpClass(cls):
        venv.create(PYTHON.parents[1], system_site_packages=True, clear=True, symlinks=True)
        folder = cls.enterClassContext(tempfile.TemporaryDirectory())
        setting = f"--config-settings=build={sys.argv[2]}"
        env = ENV | {"PYTHONDONTWRITEBYTECODE": "1"}
        subprocess.run(
            [*PIP, "wheel", "--no-index", setting, "-w", folder, ROOT], check=True, env=env
        )
        (cls.wheel,) = Path(folder).iterdir()
        subprocess.run([*PIP, "install", "--no-index", cls.wheel], check=True)
        described = subprocess.check_output([PYTHON, "-Ic", DESCRIBE])
        prefix, cls.version, cls.facts = json.loads(described)
        cls.prefix = Path(prefix)

    def test_one_small_wheel_serves_every_python(self):
        print(self.wheel.name, self.wheel.stat().st_size, "bytes")
        self.assertRegex(self.wheel.name, rf"^gdactl-{self.version}-py3-none-linux_\w+\.whl$")
        self.assertLess(self.wheel.stat().st_size, 30e6)
        self.assertTrue(self.prefix.is_relative_to(PYTHON.parents[1].resolve()))
        self.assertTrue((self.prefix / "py.typed").exists())

    def test_the_command_finds_the_nccl_library_beside_it(self):
        library = Path(self.gdactl("nccl").stdout.strip())
        self.assertTrue(library.is_relative_to(self.prefix), library)
        status = self.gdactl("nccl", "--", "grep", "SigIgn", "/proc/self/status").stdout
        self.assertFalse(int(status.split()[1], 16) >> (signal.SIGPIPE - 1) & 1)

    def test_a_program_links_and_the_headers_agree_with_python(self):
        checks = (f'_Static_assert({c} == {n}, "{c}");' for c, n in self.facts.items())
        (self.scratch / "main.c").write_text(PROGRAM % "\n".join(checks))
        (folder,) = self.prefix.glob("lib*/pkgconfig")
        env = {"PKG_CONFIG_PATH": str(folder), "GDA_MEMORY": "host"}
        asked = "pkg-config", "--cflags", "--libs", "gdactl-ctrl", "gdactl-nccl"
        flags = self.run_program(*asked, env=env).stdout.split()
        self.run_program("cc", "main.c", *flags, cwd=self.scratch)
        self.gdactl("nccl", "--", self.scratch / "a.out", env=env)

    def test_a_repaired_wheel_needs_only_what_every_linux_has(self):
        tools, site = self.scratch / "tools", self.scratch / "site"
        options = "--no-compile", "--retries=1", "--timeout=30", "--target"
        if subprocess.run(
            [*PIP, "install", *options, tools, *REPAIR_TOOLS], check=False
        ).returncode:
            self.skipTest("pip cannot download auditwheel")
        env = {"PYTHONPATH": str(tools), "PATH": f"{tools}/bin:{ENV['PATH']}"}
        repair = "repair", "--exclude", "libamdhip64*", "-w", self.scratch, self.wheel
        self.run_program(PYTHON, "-m", "auditwheel", *repair, env=env)
        (wheel,) = self.scratch.glob("*-py3-none-manylinux*.whl")
        self.assertLess(wheel.stat().st_size, 30e6)
        self.run_program(*PIP, "install", *options, site, wheel)
        command, library = site / "gdactl/bin/gdactl", next(site.glob("gdactl/lib*/*-ctrl.so.*"))
        found = re.findall(
            r"(\S+)\.so\S* => (\S+)", self.run_program("ldd", command, library).stdout
        )
        foreign = {name for name, path in found if not path.startswith(str(site))}
        self.assertLessEqual(foreign, {"libc", "libm", "libexpat", "libz"})
        job = "run", "-n", 2, "--", PYTHON, "-c", "import gdactl; gdactl.join().close()"
        self.run_program(command, *job, env={"PYTHONPATH": str(site), "GDA_MEMORY": "host"})

    def test_the_process_keeps_its_own_openssl(self):
        script = "import gdactl; print(open('/proc/self/maps').read())"
        mapped = self.run_program(PYTHON, "-Ic", script).stdout.split()
        names = [os.path.basename(path) for path in set(mapped)]
        self.assertEqual(len([name for name in names if "libgdactl-dataplane" in name]), 1)
        self.assertEqual([name for name in names if name.startswith(("libssl", "libcrypto"))], [])


if __name__ == "__main__":
    main()
