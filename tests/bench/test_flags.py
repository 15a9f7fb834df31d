"""The flags of nccl-tests: each has its meaning, or is refused with the reason."""

import json
import os
import re
import signal
import subprocess

from bench import Case, rows
from case import ENV, GDACTL, main

ROW = "-b 1K -e 1K -n 3"
DEFAULTS = """nthreads=1 ngpus=2 minbytes=1K maxbytes=1K stepbytes=1M stepfactor=1 iters=2
    agg_iters=1 warmup_iters=1 run_cycles=1 parallel_init=0 check=1 op=sum datatype=float root=0
    blocking=0 stream_null=0 timeout=0 cudagraph=0 report_cputime=0 report_timestamps=0 average=1
    local_register=0 cta_policy=0 device_implementation=0 device_cta_count=16 unalign=0
    per_iter_timing=0 per_iter_skip=0"""


class Flags(Case):
    def calls(self, flags):
        """Rank 0's reduce-scatters as the addresses of their inputs, and its waits as None."""
        done = self.bench(f"reduce_scatter {ROW} -w 0 -c 0 {flags}", env={"FAULT": "log"})
        lines = re.findall(r"(?m)^(?:call (\d+)|wait)$", done.stderr)
        return [int(line) if line else None for line in lines]

    def test_the_defaults_by_both_names(self):
        short = "-t 1 -m 1 -N 1 -p 0 -z 0 -y 0 -T 0 -C 0 -S 0 -R 0 -x 0 -D 0 -M 0 -u 0 -I 0 -K 0"
        for flags in (f"{ROW} {short}", " ".join(f"--{flag}" for flag in DEFAULTS.split())):
            config = self.checked(f"all_reduce {flags}", 1)["config"]
            self.assertEqual((config["ranks"], config["buffers"]), (2, "ordinary"))

    def test_threads_times_gpus(self):
        self.assertEqual(self.checked(f"all_reduce {ROW} -t 2 -g 2", 1)["config"]["ranks"], 4)

    def test_one_gpu_for_each_process_of_a_launcher(self):
        def run(flags, status):
            command = [GDACTL, "bench", "all_reduce", *f"{ROW} --memory host {flags}".split()]
            return self.gdactl("run", "-n", 2, "--", *command, status=status)

        self.assertIn("# ranks 2 ", run("-g 1", 0).stdout)
        for flags in ("-g 8", "-t 2"):
            self.assertIn("each process is one rank", run(flags, 1).stderr)

    def test_cycles_and_roots(self):
        results = self.checked("broadcast -b 8 -e 16 -f 2 -n 1 -N 2 -r all", 8)["results"]
        self.assertEqual(
            [(int(row["root"]), row["size"]) for row in results],
            [(root, size) for root in (0, 1) for size in (8, 16, 8, 16)],
        )

    def test_endless_cycles(self):
        command = [GDACTL, *"bench put --memory host -e 8 -n 1 -N 0".split()]
        more = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        with subprocess.Popen(command, env=ENV, **more) as process:
            data = (line.split()[0] for line in process.stdout if not line.startswith("#"))
            sizes = [next(data, None) for _ in range(3)]
            os.killpg(process.pid, signal.SIGKILL)
        self.assertEqual(sizes, ["8"] * 3)

    def test_where_the_host_waits(self):
        for flags, runs in (("-z 0", [6]), ("-z 1", [1] * 6), ("-z 2", [1] * 6), ("-z 3", [2] * 3)):
            marks = "".join("c" if call else " " for call in self.calls(f"-m 2 {flags}"))
            self.assertEqual([len(run) for run in marks.split()], runs * 2, flags)

    def test_unaligned_buffers(self):
        self.assertEqual({call % 16 for call in self.calls("-u 3 -d half") if call}, {6})
        for operation in ("all_gather", "alltoallv", "sendrecv"):
            self.checked(f"{operation} -b 8K -e 8K -n 1 -u 1 -d double -y 1", 1)

    def test_more_columns(self):
        path = self.scratch / "out.json"
        table = self.bench(f"all_reduce {ROW} -z 2 -m 2 -I 1 -K 1 -C 1 -S 1 -J {path}").stdout
        self.assertRegex(table, r"root  cputime .* i_min    i_max    i_p99    i_cv% .* timestamp\n")
        self.assertRegex(" ".join(rows(table)[0][21:]), r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d$")
        (row,) = self.parse(path.read_text())["results"]
        spread = row["in_place_per_iter"]
        self.assertEqual((row["actual_iterations"], spread["skipped_iterations"]), (6, 1))
        self.assertAlmostEqual((spread["min_us"] + spread["max_us"]) / spread["avg_us"], 2, 4)
        self.assertGreater(row["in_place"]["cpu_time"], 0)

    def test_refusals_say_why(self):
        for words, why in (
            ("all_reduce -x 1", "none of NCCL's policies"),
            ("all_reduce -D 1", "example kernels"),
            ("all_reduce -H 1", "one-sided calls"),
            ("all_reduce -U 1", "NCCL's choices"),
            ("all_reduce -M 1", "free memory"),
            ("all_reduce -R 2 --buffers ordinary", "contradicts"),
            ("all_reduce -R 1 --timing device", "one kernel"),
            ("all_reduce -I 1", "needs -z"),
            ("all_reduce -z 2 -I 1 -K 20", "below -n"),
            ("all_reduce -z 1 -G 2", "does not go with -G"),
            ("all_reduce -C 1 --timing device", "one kernel"),
            ("all_reduce -N 0 --format json", "never ends"),
            ("all_reduce -t 2 --hosts localhost", "--ranks-per-host"),
            ("put -u 1", "is for collectives"),
            ("put --hosts localhost", "at least 2 ranks"),
        ):
            self.assertIn(why, self.bench(words, status=2).stderr)

    def test_results_go_into_a_pipe(self):
        pipe = self.scratch / "pipe"
        os.mkfifo(pipe)
        with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
            self.bench(f"all_reduce {ROW} -J {pipe}")
            self.assertEqual(len(json.load(reader)["results"]), 1)
        self.assertEqual(list(self.scratch.iterdir()), [pipe])


main()
