"""Kernels' waits and times, and replayed graphs."""

import subprocess

from case import ENV, main, skip
from jobs import SUBJECT
from observed import Observed


class Gpu(Observed):
    memory = "gpu"
    clock_error_us = 100

    def test_times_are_on_the_host_clock(self):
        self.check_mixed(self.trace(2, "mixed", "30"), 2, 30)

    def test_each_replay_is_traced(self):
        calls = [call for call in self.trace(2, "replays", "500") if call["pid"] == 1]
        self.assertEqual([call["args"]["number"] for call in calls], list(range(1, 1501)))
        self.assertEqual([call["args"]["bytes"] for call in calls], [8, 16, 32] * 500)
        self.assertEqual([call for call in calls if "end" not in call["args"]], [])
        print("the median call took", sorted(call["dur"] for call in calls)[750], "us")

    def test_a_short_kernel_says_whom_it_waits_for(self):
        self.check_absent_rank_is_named()
        self.gdactl("stop", self.name)

    def test_a_straggler(self):
        self.check_straggler_is_named()
        self.gdactl("stop", self.name)


ALONE = subprocess.run(
    [SUBJECT, "exits"], env=ENV | {"GDA_MEMORY": "gpu"}, capture_output=True, text=True, check=False
)
if ALONE.returncode == 1:
    skip(ALONE.stdout.strip())
main()
