"""The trace, the last calls of a failed job, and the debug log."""

import fcntl
import json
import subprocess

from case import ENV, GDACTL, main
from jobs import SUBJECT
from observed import Observed, calls_in


class Trace(Observed):
    def test_every_call_of_every_rank(self):
        self.check_mixed(self.trace(3, "mixed", "30"), 3, 30)
        events = json.loads((self.scratch / "trace.json").read_text())["traceEvents"]
        names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        self.assertEqual([names[rank][:9] for rank in range(3)], [f"rank {r} on" for r in range(3)])

    def alone(self, scenario, path, status=0):
        env = {"GDA_MEMORY": "host", "GDA_TRACE": str(path)}
        return self.run_program(SUBJECT, scenario, env=env, status=status, timeout=60)

    def test_a_program_that_is_alone_and_does_not_leave(self):
        path = self.scratch / "trace.json"
        path.write_text("x" * 100000)
        self.alone("exits", path)
        self.assertEqual([(c["pid"], c["name"]) for c in calls_in(path)], [(0, "all_reduce")])

    def test_the_file_of_a_running_job_is_kept(self):
        path = self.scratch / "trace.json"
        path.write_text("taken")
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self.alone("mixed", path)
        self.assertEqual(path.read_text(), "taken")
        (beside,) = self.scratch.glob("trace.*.json")
        self.assertEqual(len(calls_in(beside)), 4)

    def test_a_file_that_cannot_be_written(self):
        path = self.scratch / "no" / "trace.json"
        job = self.job(2, [SUBJECT, "mixed"])
        done = self.gdactl("run", "--trace", path, job, status=1, timeout=60)
        self.check_cause(done.stderr, "cannot write the trace .*/no/trace.json: No such file")

    def test_a_file_that_can_grow_no_more(self):
        path = self.scratch / "trace.json"
        job = self.job(1, ["prlimit", "--fsize=unlimited", SUBJECT, "many", "20000"])
        limited = ["--fsize=2000000:unlimited", GDACTL, "run", "--trace", path, job]
        done = self.run_program("prlimit", *limited, status=1, timeout=60)
        self.assertNotIn("error", done.stdout)
        self.check_cause(done.stderr, "cannot write the trace .*: File too large")
        self.assertLess(len(calls_in(path)), 20000)

    def test_a_failed_job_shows_its_last_calls(self):
        path = self.scratch / "trace.json"
        job = self.check_absent_rank_is_named(trace=str(path))
        self.gdactl("stop", self.name)
        output = job.finish(1)
        self.assertRegex(
            output,
            r"  rank 2.*:\n.* #1 all_reduce of 8 B, float32, sum \(\S+\)\n"
            r".*  ranks? 0.*:\n.* #2 all_reduce of 16 B, float32, sum \(\S+\), NOT FINISHED\n",
        )
        self.check_cause(output, "stopped")
        ended = [(call["pid"], "end" in call["args"]) for call in calls_in(path)]
        self.assertEqual(ended, [(0, True), (0, False), (1, True), (1, False), (2, True)])


class Independent(Observed):
    """As the NCCL library's ranks are. Their service is in the lowest rank that is left."""

    def start_ranks(self, scenario):
        self.path = self.scratch / "trace.json"
        env = (
            ENV
            | self.mark
            | {"GDA_MEMORY": "host", "GDA_TRACE": str(self.path), "INDEPENDENT": "1"}
        )
        env |= {
            "GDA_SIZE": "3",
            "GDA_ADDRESS": f"@{self.name}",
            "XDG_STATE_HOME": str(self.scratch),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return [
            subprocess.Popen([SUBJECT, scenario], env=env | {"GDA_RANK": str(rank)}, **pipes)
            for rank in range(3)
        ]

    def finish(self, ranks):
        for rank in ranks:
            rank.stdin.close()
        for rank in ranks:
            with rank.stdout:
                self.assertEqual(rank.wait(60), 0, rank.stdout.read())

    def traced(self):
        """Each call of each file, with whether that is the first."""
        files = self.scratch.glob("trace*.json")
        return sorted(
            (c["pid"], c["args"]["bytes"], f == self.path) for f in files for c in calls_in(f)
        )

    def test_ranks_that_exit_at_once(self):
        self.finish(self.start_ranks("exits"))
        self.assertEqual([call[:2] for call in self.traced()], [(0, 8), (1, 8), (2, 8)])

    def test_the_next_service_writes_beside_the_first(self):
        first, *others = self.start_ranks("outlives")
        self.finish([first])
        self.finish(others)
        later = [call for call in self.traced() if call[1] == 16]
        self.assertEqual(later, [(1, 16, False), (2, 16, False)])
        self.assertEqual([call[0] for call in self.traced() if call[1] == 8], [0, 1, 2])
        self.assertEqual(len(list(self.scratch.glob("gdactl/jobs/*"))), 1)


class Debug(Observed):
    def log(self, level, **more):
        settings = self.settings(debug=level, **more)
        return self.launch(3, [SUBJECT, "mixed"], dataplane=settings).stderr

    def test_each_path_has_its_reason(self):
        log = self.log("info", **{"team-size": 2, "path": "mapped,tcp"})
        self.assertIn("INFO rank 0 of 3: mapped leads to rank 1: they are in this rank's team", log)
        self.assertIn("INFO rank 2 of 3: tcp leads to ranks 0-1: ", log)
        self.assertIn("verbs was passed over: it is not among the allowed paths", log)

    def test_a_fallback_is_a_warning(self):
        log = self.log("warn", path="verbs,tcp", nics="lo")
        self.assertRegex(log, r"WARN rank 1 of 3: verbs was passed over: \w")
        self.assertNotIn("INFO", log)
        self.assertEqual(self.log(None), "")

    def test_the_choice_of_nics(self):
        env = {"GDA_MEMORY": "host", "GDA_DEBUG": "info", "GDA_NICS": "lo"}
        log = self.run_program(SUBJECT, "exits", env=env).stderr
        self.assertIn("host memory takes lo. The nics setting names them.", log)


main()
