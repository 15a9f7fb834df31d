"""`gdactl run` on this host: what the ranks get, what becomes of their output, and how it ends."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

from case import ENV, GDACTL, ROOT, main
from jobs import SUBJECT, TIMEOUT, Case, by_rank, marked, parent, subject, wait_for

CHOPPED = """
import os
rank = os.environ["RANK"].encode()
for line in range(200):
    for piece in (rank * 3000, rank * 5, b"\\n"):
        os.write(1, piece)
os.write(1, rank * 300000 + b"\\n")
os.write(2, b"no end")
"""


class Run(Case):
    def test_arguments_and_variables(self):
        for rank, env in enumerate(self.check_byte_for_byte(3)):
            for name in "GDA_RANK GDA_LOCAL_RANK RANK LOCAL_RANK ROLE_RANK".split():
                self.assertEqual(env[name], str(rank))
            for name in "GDA_SIZE WORLD_SIZE LOCAL_WORLD_SIZE".split():
                self.assertEqual(env[name], "3")
            self.assertEqual((env["GROUP_RANK"], env["MASTER_ADDR"]), ("0", "127.0.0.1"))
            self.assertRegex(env["GDA_ADDRESS"], r"^127\.0\.0\.1:\d+$")
            self.assertGreater(int(env["MASTER_PORT"]), 1023)

    def test_a_variable_overrides_the_file(self):
        path = self.job(
            1, ["printenv", "GDA_CHANNELS", "GDA_BLOCKS"], dataplane={"channels": 2, "blocks": 3}
        )
        self.assertEqual(
            self.gdactl("run", path, env={"GDA_CHANNELS": "4"}).stdout, "[0] 4\n[0] 3\n"
        )

    def test_host_ranks_share_the_cpus_out(self):
        cpus = sorted(os.sched_getaffinity(0))
        ranks = min(len(cpus), 2)
        command = [sys.executable, "-c", "import os; print(sorted(os.sched_getaffinity(0)))"]
        shares = by_rank(self.launch(ranks, command).stdout, "")
        self.assertEqual([cpu for rank in range(ranks) for cpu in json.loads(shares[rank])], cpus)

    def test_lines_stay_whole(self):
        done = self.launch(3, [sys.executable, "-c", CHOPPED])
        want = [f"[{r}] {str(r) * n}" for r in range(3) for n in [3005] * 200 + [300000]]
        self.assertTrue(sorted(done.stdout.splitlines()) == sorted(want))
        self.assertEqual(sorted(done.stderr.splitlines()), [f"[{r}] no end" for r in range(3)])

    def test_a_terminal_gets_lines_at_once(self):
        ours, theirs = pty.openpty()
        path = self.job(1, ["sh", "-c", "test -t 1 && echo terminal"])
        subprocess.run([GDACTL, "run", path], stdout=theirs, env=ENV, check=True)
        self.assertEqual(os.read(ours, 100), b"[0] terminal\r\n")
        os.close(ours)
        os.close(theirs)

    def test_a_reader_that_pauses_loses_nothing(self):
        line = "x" * 999
        path = self.job(
            2, ["sh", "-c", f"yes {line} | head -n 10000"], dataplane={"liveness": "2s"}
        )
        with subprocess.Popen([GDACTL, "run", path], stdout=subprocess.PIPE, env=ENV) as job:
            time.sleep(2)
            self.assertEqual(self.status(self.name)["state"], "running")
            self.assertEqual(len(job.stdout.read()), 2 * 10000 * len(f"[0] {line}\n"))
        self.assertEqual(job.returncode, 0)

    def test_a_reader_that_leaves_ends_the_job(self):
        script = '"$0" run "$1" | head -n 1'
        done = self.run_program("sh", "-c", script, GDACTL, self.job(2, ["yes"]), timeout=TIMEOUT)
        self.check_cause(done.stderr, "cannot write the output")
        self.nothing_is_left()

    def test_stderr_that_cannot_be_written_fails_the_job(self):
        words = [GDACTL, "run", "-n", 2, "--", "sh", "-c"]
        self.run_program("sh", "-c", '"$@" 2>/dev/full', "sh", *words, "echo >&2", status=1)
        self.run_program("sh", "-c", '"$@" 2>&-', "sh", *words, "echo >&2")
        script = 'set -o pipefail; "$@" 2>&1 | head -n 1'
        self.run_program("bash", "-c", script, "sh", *words, "yes >&2", status=1, timeout=TIMEOUT)

    def test_a_filter_may_outlast_its_rank(self):
        """It holds half a line as the rank ends, and its input ends only with another leftover."""
        script = "exec > >(printf half; sleep 2; sort); sleep 600 & echo b; echo a"
        self.assertEqual(self.launch(1, ["bash", "-c", script]).stdout, "[0] halfa\n[0] b\n")
        self.nothing_is_left()

    def test_a_filter_passes_on_a_failed_ranks_last_words(self):
        script = "mkfifo up; exec > >(: >up; cat >all; sleep .1; cat all); : <up; echo why; false"
        words = ["run", "-n", 1, "--", "bash", "-c", script]
        self.assertEqual(self.gdactl(*words, status=1, cwd=self.scratch).stdout, "[0] why\n")

    def test_a_filter_that_never_ends_is_reported(self):
        script = "exec > >(exec sleep 600)"
        done = self.launch(1, ["bash", "-c", script], dataplane={"liveness": "2s"})
        self.assertIn("ranks 0 to 0 left a filter running", done.stderr)
        self.nothing_is_left()

    def test_each_rank_has_a_log(self):
        logs = self.scratch / "new/logs"
        for word in ("first", "second"):
            script = f'[ "$RANK" = 2 ] || echo {word} $RANK >&$((RANK + 1))'
            done = self.gdactl("run", "-n", 3, "--log-dir", logs, "--", "sh", "-c", script)
        self.assertEqual((done.stdout, done.stderr), ("[0] second 0\n", "[1] second 1\n"))
        self.assertEqual(
            {path.name: path.read_text() for path in logs.iterdir()},
            {"rank-0.log": "second 0\n", "rank-1.log": "second 1\n", "rank-2.log": ""},
        )
        (logs / "rank-0.log").unlink()
        (logs / "rank-0.log").symlink_to("/dev/full")
        done = self.launch(1, ["echo"], log_dir="new/logs", status=1)
        self.assertIn("rank-0.log: No space left", done.stderr)
        done = self.launch(1, ["echo"], log_dir="job.yaml", status=1)
        self.assertRegex(done.stderr, "cannot write logs in .*job.yaml: Not a directory")
        self.assertEqual(done.stdout, "")

    def test_a_job_without_a_file(self):
        words = ["sh", "-c", 'echo $WORLD_SIZE $GDA_CHANNELS "$@"', "sh", "-n", "--", "--help"]
        done = self.gdactl("run", "-n2", "--channels=3", "--", *words, env={"GDA_CHANNELS": "2"})
        self.assertEqual(by_rank(done.stdout, ""), dict.fromkeys((0, 1), "2 3 -n -- --help"))

    def test_many_variables(self):
        env = {f"V{i}": "x" for i in range(40000)} | {"HOME": "last"}
        done = self.launch(1, ["env"], env=env, dataplane={"liveness": "2s"})
        self.assertEqual(done.stdout.count("=x\n"), 40000)
        self.assertEqual(by_rank(done.stdout, "HOME="), {0: "last"})

    def test_programs_may_follow_each_other(self):
        output = self.launch(3, ["sh", "-c", '"$0" joins=2 && "$0"', SUBJECT]).stdout
        self.assertEqual(output.count("[1] done 0:mapped 1:self 2:mapped\n"), 3)

    def test_one_rank(self):
        self.assertEqual(by_rank(self.launch(1, subject()).stdout, "done"), {0: "0:self"})

    def test_a_bench_section(self):
        bench = {"operation": "all_reduce", "minbytes": 8, "maxbytes": "1K", "stepfactor": 128}
        done = self.launch(3, bench=bench | {"format": "json"})
        self.assertEqual([row["size"] for row in json.loads(done.stdout)["results"]], [8, 1024])

    def test_the_local_examples_run(self):
        for name in ("hello", "bench"):
            done = self.gdactl(
                "run", ROOT / "contrib" / "examples" / f"{name}.yaml", env={"GDA_MEMORY": "host"}
            )
            self.assertTrue(done.stdout)

    def test_the_first_failure_ends_the_rest(self):
        script = 'if [ "$RANK" = 1 ]; then echo why >&2; exit 7; fi; exec sleep 600'
        done = self.launch(3, ["sh", "-c", script], status=1)
        self.assertIn("[1] why\n", done.stderr)
        self.check_cause(done.stderr, r"rank 1 \(on .*\) exited with status 7$")
        self.nothing_is_left()

    def test_a_missing_program(self):
        done = self.launch(2, ["./nothing-here"], status=1)
        self.assertIn("cannot run ./nothing-here: No such file", done.stderr)
        self.check_cause(done.stderr, "exited with status 127")

    def test_a_missing_launcher(self):
        path = self.job(2, ["true"], launcher="ssh", hosts=["localhost"])
        done = self.gdactl("run", path, status=1, env={"PATH": str(self.scratch)})
        self.assertIn("cannot run ssh", done.stderr)
        self.check_cause(done.stderr, "cannot start on localhost")

    def test_descendants_do_not_outlive_a_success(self):
        self.launch(2, ["sh", "-c", "setsid sleep 600 &"])
        self.assertEqual(marked(f"TEST_MARK={self.name}"), [])

    def test_a_rank_that_ignores_sigterm(self):
        job = self.start(1, ["sh", "-c", "trap '' TERM; echo ready $$; exec sleep 600"])
        job.pids(1)
        job.process.terminate()
        job.finish(1)
        self.assertEqual(marked(f"TEST_MARK={self.name}"), [])

    def test_signals_leave_nothing(self):
        for how in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
            with self.subTest(how):
                self.check_ends_cleanly(2, how)

    def test_a_killed_agent_leaves_nothing(self):
        for generations in (1, 2):
            job = self.start(2, ["sh", "-c", "setsid sleep 600 & echo ready $$; wait"])
            pid = job.pids(2)[0]
            for _ in range(generations):
                pid = parent(pid)
            os.kill(pid, signal.SIGKILL)
            self.check_cause(job.finish(1), "rank [01]")
            self.nothing_is_left()

    def test_a_stopped_agent_leaves_nothing(self):
        self.check_stopped_agent(2)

    def test_a_suspended_launcher_keeps_the_survivors_time(self):
        began = time.monotonic()
        job = self.start(2, ["sh", "-c", '[ "$RANK" = 0 ] && exec sleep 600'], shrink=True)
        job.until("rank 1 .* exited with status 1")
        job.process.send_signal(signal.SIGSTOP)
        time.sleep(2)
        job.process.send_signal(signal.SIGCONT)
        job.finish(1)
        self.assertGreater(time.monotonic() - began, 3.4)  # their 2 s, and most of the pause

    def test_stop(self):
        job = self.start(2, ["sleep", "600"])
        wait_for(lambda: self.name in self.gdactl("status").stdout, "the job")
        offered = self.gdactl("completion", "--words", "--", "stop", self.name[:-1]).stdout
        self.assertEqual(offered, f"{self.name}\n")
        self.gdactl("stop", self.name)
        self.assertNotIn(self.name, self.gdactl("status").stdout)
        self.check_cause(job.finish(1), "stopped by 'gdactl stop'")
        self.assertIn("no job", self.gdactl("stop", self.name, status=1).stderr)


main()
