"""The benchmark notices wrong results and dead ranks. It is run with faults.c linked in."""

import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import CHECKED, ONE_SIDED, Case, rows, wrong
from case import ENV, GDACTL, main


class Planted(Case):
    def wrong_under(self, fault, words):
        document = self.document(f"{words} -n 2", status=1, env={"FAULT": fault})
        counts = [wrong(result) for result in document["results"]]
        total = sum(count or 0 for row in counts for count in row)
        self.assertEqual(document["out_of_bounds"], {"count": total, "okay": False})
        return counts

    def test_one_bit_of_one_element_on_one_rank(self):
        # The larger size is past what the check reads at a time.
        flags = "reduce_scatter -d int8 -b 48 -e 9M -f 196608 --ranks 3"
        self.assertEqual(self.wrong_under("last-bit", flags), [[1, 1], [1, 1]])
        flags = "reduce_scatter -d all -o avg -e 64 -c 2"
        self.assertEqual(self.wrong_under("last-bit", flags), [[2, 2]] * 12)

    def test_the_table_says_so(self):
        done = self.bench("reduce_scatter -e 1K", status=1, env={"FAULT": "last-bit"})
        self.assertEqual([rows(done.stdout)[0][column] for column in (8, 12)], ["1", "1"])
        self.assertIn("# Out of bounds values : 2 FAILED\n", done.stdout)
        self.assertIn("wrong elements: 2", done.stderr)

    def test_pairs_takes_wrong_data_for_a_dead_link(self):
        words = "bench pairs --memory host -s 4K -n 1".split()
        done = self.gdactl(*words, status=1, env={"FAULT": "last-byte"})
        self.assertRegex(done.stdout, "Dead link: .*: 1 bytes from rank 0 reached rank 1 wrong")

    def test_transfer_counts_a_page_that_is_left_out(self):
        words = "bench transfer --memory host -b 5 -e 5K -f 1024 --pages 9 --depth 2 -n 1".split()
        for path, *more in ("mapped", "--notify"), ("tcp", "--on-host", "1"):
            done = self.gdactl(*words, *more, "--path", path, "--format", "json")
            document = json.loads(done.stdout)
            found = [(row["page_bytes"], row["wrong"]) for row in document["rows"]]
            self.assertEqual((document["path"], found), (path, [(5, 0), (5120, 0)]))
        done = self.gdactl(*words, status=1, env={"FAULT": "unwritten"})
        self.assertEqual([row[-1] for row in rows(done.stdout)], ["4", "4"])
        self.assertIn("wrong pages: 8", done.stderr)
        self.assertIn("is not from 1 to 1G", self.gdactl(*words, "-b", "0", status=2).stderr)

    def test_an_element_left_unwritten(self):
        self.assertEqual(self.wrong_under("unwritten", "reduce_scatter -e 1K"), [[1, 1]])

    def test_every_operation_is_checked(self):
        for operation in CHECKED:
            with self.subTest(operation=operation):
                self.assertGreater(
                    self.wrong_under("last-byte", f"{operation} -b 1K -e 1K")[0][0], 0
                )

    def test_a_kernel_that_does_nothing(self):
        for operation, elements in zip(ONE_SIDED, (64, 64, 8, 128, 128), strict=True):
            with self.subTest(operation=operation):
                self.assertEqual(self.wrong_under("idle", f"{operation} -b 64 -e 64"), [[elements]])

    def test_the_share_of_the_copy_rate_is_explained(self):
        for fault, copy_rate, above in (
            ("slow-copy", "0.0", True),
            ("fast-copy", "1000000.0", False),
        ):
            with self.subTest(fault):
                table = self.bench("reduce_scatter -b 1M -e 1M", env={"FAULT": fault}).stdout
                share = float(re.search(r"Share of copy rate +: ([\d.]+)%", table)[1])
                rate = re.search(rf"at ([\d.]+) GB/s or more, .* at {copy_rate} GB/s", table)[1]
                # Two ranks read a buffer each, and write half of one each.
                self.assertAlmostEqual(float(rate), 3 * float(rows(table)[0][6]), delta=0.1)
                self.assertEqual(share > 100, above)
                self.assertEqual("not an upper limit" in table, above)

    def test_no_row_is_no_pass(self):
        done = self.bench("reduce_scatter -e 1K", status=1, env={"FAULT": "no-rows"})
        self.assertNotIn("OK", done.stdout)
        self.assertIn("nothing was measured", done.stderr)
        document = self.document("put -e 8 -n 1", status=1, env={"FAULT": "no-rows"})
        self.assertFalse(document["out_of_bounds"]["okay"])
        self.assertEqual(document["errors"], ["nothing was measured"])

    def test_every_rank_knows_why_the_report_failed(self):
        # The launcher passes on the words of whichever rank ends first.
        def rank(number):
            env = {"GDA_RANK": str(number), "GDA_SIZE": "2", "GDA_ADDRESS": f"@{self.scratch}"}
            return self.bench("put -e 8 -n 1", status=1, env=env | {"FAULT": "no-rows"})

        with ThreadPoolExecutor(2) as pool:
            for done in pool.map(rank, range(2)):
                self.assertIn("nothing was measured", done.stderr)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ")[-1][0] != "Z"
    except OSError:
        return False


class Killed(Case):
    def start(self):
        """Returns a launcher and its ranks, which are past their set-up and will run for hours."""
        flags = "reduce_scatter --memory host --ranks 3 -b 1M -e 1M -n 2000000000"
        launcher = subprocess.Popen(
            [GDACTL, "bench", *flags.split()],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=ENV | {"TMPDIR": str(self.scratch), "XDG_RUNTIME_DIR": str(self.scratch)},
        )
        self.addCleanup(launcher.communicate)
        self.addCleanup(launcher.kill)
        ranks = []
        for line in launcher.stdout:
            ranks += map(int, re.findall(r"Pid +(\d+)", line))
            if len(ranks) == 3:
                return launcher, ranks
        self.fail(launcher.stderr.read())

    def await_end(self, pids):
        deadline = time.monotonic() + 60
        while any(map(is_running, pids)):
            self.assertLess(time.monotonic(), deadline, "a rank outlived its launcher")
            time.sleep(0.01)

    def test_nothing_stays_behind(self):
        # Other programs use /dev/shm too, so this looks at the files that the ranks hold.
        launcher, ranks = self.start()
        shared = set()
        for pid in ranks:
            maps = Path(f"/proc/{pid}/maps").read_text()
            shared.update(re.findall(r"(?m)^\S+ rw.s \S+ \S+ \d+ +(.*)$", maps))
        self.assertTrue(shared)
        launcher.kill()
        self.await_end(ranks)
        self.assertEqual([name for name in shared if not name.endswith(" (deleted)")], [])
        self.assertEqual(list(self.scratch.iterdir()), [])

    def test_a_dead_rank_is_named(self):
        launcher, ranks = self.start()
        os.kill(ranks[1], signal.SIGKILL)
        _, errors = launcher.communicate(timeout=60)
        self.assertEqual(launcher.returncode, 1)
        self.assertIn("rank 1 was killed by signal 9", errors)
        self.await_end(ranks)


if __name__ == "__main__":
    main()
