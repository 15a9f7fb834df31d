"""What the tests of watching a job share, on host memory and on a GPU."""

import json

from jobs import SUBJECT, Case, wait_for


def calls_in(path):
    """The trace's calls, in the order of their ranks and times."""
    events = json.loads(path.read_text())["traceEvents"]
    return sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["pid"], e["ts"]))


class Observed(Case):
    memory = "host"

    def settings(self, **more):
        return {"memory": self.memory, "liveness": "3s"} | more

    def trace(self, ranks, *scenario, status=0, **more):
        path = self.scratch / "trace.json"
        job = self.job(ranks, [SUBJECT, *scenario], dataplane=self.settings(**more))
        self.done = self.gdactl("run", "--trace", path, job, status=status, timeout=120)
        return calls_in(path)

    def status_once(self, condition):
        def look():
            job = self.status(self.name)
            return condition(job) and job

        return wait_for(look, "the status to change")

    def check_mixed(self, calls, ranks, late_ms):
        """No rank can end a call before all have arrived, so this also tests the clocks."""
        for rank in range(ranks):
            own = [call for call in calls if call["pid"] == rank]
            self.assertEqual(
                [(c["name"], c["args"]["bytes"], c["args"]["type"], c["tid"] != 0) for c in own],
                [
                    ("all_reduce", 8, "float32", False),
                    ("all_reduce", 4 << 20, "float32", False),
                    ("all_gather", 64, "int32", False),
                    ("broadcast", 3, "uint8", True),
                ],
            )
            for call in own:
                times = call["args"]
                self.assertNotEqual(times["algorithm"], "unknown")
                self.assertEqual(times["arrival"], call["ts"])
                self.assertAlmostEqual(times["end"], call["ts"] + call["dur"], places=2)
                self.assertTrue(times["arrival"] <= times["start"] <= times["end"], call)
        gathers = [call["args"] for call in calls if call["name"] == "all_gather"]
        arrivals = [call["arrival"] for call in gathers]
        self.assertEqual({call["last_rank"] for call in gathers}, {arrivals.index(max(arrivals))})
        before = [call["args"] for call in calls if call["args"]["bytes"] == 4 << 20]
        self.assertGreater(arrivals[-1] - before[-1]["end"], 1000 * late_ms - self.clock_error_us)
        self.assertLess(max(arrivals), min(call["end"] for call in gathers) + self.clock_error_us)

    clock_error_us = 0.01

    def check_absent_rank_is_named(self, **more):
        job = self.start(3, [SUBJECT, "absent", "2"], dataplane=self.settings(**more))
        job.pids(3)
        seen = self.status_once(
            lambda job: all(r["waits_for"] for r in job["ranks"][:2]) and job["ranks"][2]["lagging"]
        )
        waits = [[wait["rank"] for wait in rank["waits_for"]] for rank in seen["ranks"]]
        self.assertEqual(waits, [[2], [2], []])
        self.assertEqual([(f["kind"], f["rank"]) for f in seen["findings"]], [("holds_up", 2)])
        return job

    def check_straggler_is_named(self):
        self.start(3, [SUBJECT, "steps", "40"], dataplane=self.settings()).pids(3)
        seen = self.status_once(lambda job: job["ranks"][1]["straggler"])
        self.assertEqual([bool(rank["straggler"]) for rank in seen["ranks"]], [False, True, False])
        print("it is 40 ms late, and was found to be", seen["ranks"][1]["straggler"])
        return seen
