"""gdactl selftest, beside a stand-in for the conformance suite that tells how it was started."""

import json
import shutil
from pathlib import Path

from case import GDACTL, ProgramCase, main

SUITE = """#!/bin/sh
echo "$GDA_PATH $GDA_CHANNELS $* $MY_TOKEN $GDA_KEY $my_password"
printf '\\033[2J\\n'
[ "$GDA_PATH" != "$BROKEN" ]
"""


class Selftest(ProgramCase):
    def setUp(self):
        super().setUp()
        self.program = shutil.copy(GDACTL, self.scratch)
        self.suite = self.scratch / "gdactl-conformance"
        self.suite.write_text(SUITE)
        self.suite.chmod(0o755)
        (self.scratch / "sys").mkdir()

    def selftest(self, *args, status, **env):
        env["LD_LIBRARY_PATH"] = str(Path(GDACTL).parents[1] / "lib")
        env["HWLOC_FSROOT"] = str(self.scratch)
        words = "selftest", "--memory=host", "--interface=lo", *args
        return self.run_program(self.program, *words, status=status, env=env)

    def test_each_path_is_tried_and_a_failure_is_told_from_a_lack(self):
        done = self.selftest("--channels=2", "--format=json", status=1, BROKEN="copy")
        report = json.loads(done.stdout)
        steps = {step["name"]: step for step in report["steps"]}
        others = {name: one["result"] for name, one in steps.items() if one["result"] != "passed"}
        lacking = {"put on direct": "unavailable", "put on verbs": "unavailable"}
        self.assertEqual(others, lacking | {"conformance on copy": "failed"})
        self.assertEqual(len(steps), 11)
        self.assertIn("it has no RDMA NIC", steps["put on verbs"]["output"])
        self.assertIn("tcp 2 host threads", steps["conformance on tcp"]["output"])
        self.assertEqual(report["settings"], {"memory": "host", "interface": "lo", "channels": "2"})

    def test_the_report_holds_no_secret_and_no_escape(self):
        secrets = {"MY_TOKEN": "a-token-of-mine", "GDA_KEY": "sixteen-letters-or-more"}
        secrets["my_password"] = "a-token-of-mine-and-its-tail"
        flags = "--path=tcp", "--hosts=localhost,127.0.0.1"
        text = self.selftest(*flags, status=0, **secrets).stdout
        self.assertRegex(text, r"conformance on tcp +passed")
        self.assertRegex(text, r"host launched \*{15} ")
        for hidden in *secrets.values(), "its-tail", "\033":
            self.assertNotIn(hidden, text)

    def test_what_it_cannot_do_is_refused_at_once(self):
        self.assertIn("--channels", self.selftest("--channels=x", status=2).stderr)
        self.suite.unlink()
        self.assertIn("a build with tests", self.selftest(status=1).stderr)


main()
