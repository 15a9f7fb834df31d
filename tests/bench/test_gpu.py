"""`gdactl bench` on a GPU. usage: test_gpu.py GDACTL [processes]"""

import json
import os
import subprocess
import sys

from bench import CHECKED, ONE_SIDED, Case
from case import ENV, GDACTL, main, skip


class Gpu(Case):
    memory = "gpu"

    def test_graph_replay(self):
        for operation in sorted(set(CHECKED) - set(ONE_SIDED)):
            with self.subTest(operation=operation):
                document = self.checked(f"{operation} -b 1K -e 16M -f 128 -n 4 -G 3 --ranks 4", 3)
                self.assertEqual(document["config"]["graph"], 3)
                self.assertEqual({row["actual_iterations"] for row in document["results"]}, {12})

    def test_both_clocks(self):
        for operation in ("reduce_scatter", *ONE_SIDED):
            for clock in ("host", "device"):
                with self.subTest(operation=operation, clock=clock):
                    self.checked(f"{operation} -b 1K -e 1M -f 1024 -n 5 --timing {clock}", 2)

    def test_every_type_and_reduction(self):
        self.check_types_and_reductions("-b 3M -e 3M --ranks 3")

    def test_the_loops_of_nccl_tests(self):
        for flags in ("-z 1 -m 2", "-z 3 -I 1 -u 1", "-y 1 -C 1", "-G 2 -m 2 -R 0"):
            with self.subTest(flags=flags):
                self.checked(f"all_reduce -b 1K -e 1M -f 1024 -n 3 {flags}", 2)

    def test_pairs(self):
        result = json.loads(
            self.gdactl(*"bench pairs --memory gpu --ranks 4 -s 1M --format json".split()).stdout
        )
        self.assertEqual((len(result["links"]), result["dead_links"]), (12, []))
        self.assertGreater(min(link["latency"] for link in result["links"]), 0)

    def test_eight_ranks_find_room(self):
        self.checked("all_reduce -b 1K -e 1M -f 1024 -n 2 --ranks 8", 2)

    def test_the_header_says_who_shares(self):
        table = self.bench("reduce_scatter -e 1K --ranks 2").stdout
        buses = {line.split("[")[1].split("]")[0] for line in table.splitlines() if " Pid " in line}
        self.assertIn(f"# GPU sharing: {'none' if len(buses) == 2 else '2 ranks share'}", table)


if __name__ == "__main__":
    # These say which GPUs are ours, and where MPS listens.
    ENV.update(
        item for item in os.environ.items() if item[0].startswith(("CUDA_", "HIP_", "ROCR_"))
    )
    probe = subprocess.run(
        [GDACTL, *"bench put --memory gpu --ranks 2 -e 8 -n 1 --format json".split()],
        capture_output=True,
        text=True,
        env=ENV,
        check=False,
    )
    if "no usable GPU" in probe.stderr:
        skip(probe.stderr[probe.stderr.index("no usable GPU") :].split("; try")[0])
    if sys.argv[2:] and probe.returncode == 0:
        if len({device["pid"] for device in json.loads(probe.stdout)["config"]["devices"]}) == 1:
            skip("processes share a GPU only under MPS")
    main()
