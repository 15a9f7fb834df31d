"""A rank is killed while the others' kernels spin, waiting for it. And pairs on a GPU."""

import os
import signal
import subprocess
import time

from case import ENV, main, skip
from jobs import Case, blames, by_rank, subject

GPU = {"memory": "gpu", "liveness": "1h"}


class Killed(Case):
    def kill_under_spinning_kernels(self, path, **keys):
        command = subject(steps=0, idle=0, count=100000, shrink=3 if keys else 0)
        job = self.start(3, command, dataplane=GPU | {"path": path}, **keys)
        victim = job.pids(3)[0]
        time.sleep(1)
        os.kill(victim, signal.SIGKILL)
        killed = time.monotonic()
        print(f"{path}: every kernel had returned after {job.until(' error ', 2) - killed:.3f} s")
        output = job.finish(0 if keys else 1)
        self.check_named(output, [1, 2], blames(0))
        self.nothing_is_left()
        return output

    def test_the_kernels_return_and_name_it(self):
        for path in ("mapped", "tcp", "copy"):
            with self.subTest(path):
                self.check_cause(self.kill_under_spinning_kernels(path), "rank 0 .* signal 9")

    def test_the_survivors_go_on(self):
        output = self.kill_under_spinning_kernels("mapped", shrink=True)
        self.assertEqual(sorted(by_rank(output, "done")), [1, 2])

    def test_pairs(self):
        done = self.launch(3, bench={"operation": "pairs"}, dataplane=GPU)
        self.assertIn("of 6 links are slow", done.stdout)


ALONE = subprocess.run(
    subject(), env=ENV | {"GDA_MEMORY": "gpu"}, capture_output=True, text=True, check=False
)
if ALONE.returncode == 1:
    skip(ALONE.stdout.strip())
main()
