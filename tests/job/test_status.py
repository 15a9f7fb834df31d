"""`gdactl status` on jobs that run, that are stuck, and that have a stopped rank."""

import json
import os
import re
import signal
import socket

from case import GDACTL, main
from jobs import Case, subject, wait_for

SAMPLE = re.compile(r'(\w+)\{((?:\w+="(?:[^"\\\n]|\\["\\n])*",?)+)\} (\d+)')


class Status(Case):
    def ranks_once(self, condition):
        def look():
            ranks = self.status(self.name)["ranks"]
            return condition(ranks) and ranks

        return wait_for(look, "the status to change")

    def test_a_stuck_job(self):
        job = self.start(3, subject(steps=0, idle=1), dataplane={"path": "tcp", "liveness": "5s"})
        pids = job.pids(3)
        ranks = self.ranks_once(
            lambda ranks: ranks[1]["lagging"] and all(r["sent_bytes"] for r in ranks)
        )
        self.assertEqual([rank["lagging"] for rank in ranks], [False, True, False])
        self.assertEqual([rank["collective"] for rank in ranks], ["all_reduce", None, "all_reduce"])
        self.assertEqual([rank["collectives_started"] for rank in ranks], [2, 1, 2])
        for number, rank in enumerate(ranks):
            self.assertEqual((rank["pid"], rank["host"]), (pids[number], socket.gethostname()))
            self.assertEqual((rank["paths"], rank["gpu"]), (["tcp"], None))

        table = self.gdactl("status", self.name).stdout
        self.assertRegex(table, rf"(?m)^1 +\S+ +{pids[1]} .* tcp .*<- LAGS$")
        self.assertEqual(table.count("LAGS"), 1)
        number = self.status(self.name)["id"]
        self.assertRegex(self.gdactl("status").stdout, rf"{number} +{self.name} +3/3 .* running")

        watcher = self.spawn([GDACTL, "status", "--watch", number])
        watcher.until("LAGS", 2)
        self.gdactl("stop", number)
        self.assertIn("has ended", watcher.finish(0))
        self.check_cause(job.finish(1), "stopped")

    def test_a_stopped_rank_and_a_stopped_launcher(self):
        job = self.start(2, subject(steps=0, idle=0), dataplane={"liveness": "1h"})
        os.kill(job.pids(2)[1], signal.SIGSTOP)
        ranks = self.ranks_once(lambda ranks: ranks[1]["state"] == "silent")
        self.assertEqual(ranks[0]["state"], "running")
        number = self.status(self.name)["id"]
        job.process.send_signal(signal.SIGSTOP)
        self.assertIn("does not answer", self.gdactl("status", number, status=1).stderr)

    def test_names_stay_text(self):
        name = f'{self.name} "q" \\ \n \x1b[2J'
        pids = self.start(2, subject(steps=0, idle=0), name=name).pids(2)
        self.assertEqual(self.status(name)["name"], name)
        self.assertNotIn("\x1b", self.gdactl("status", name).stdout + self.gdactl("status").stdout)
        lines = self.gdactl("status", name, "--format", "prometheus").stdout.splitlines()
        samples = [SAMPLE.fullmatch(line) for line in lines if not line.startswith("# ")]
        self.assertNotIn(None, samples)
        values = [(sample[1], sample[3]) for sample in samples]
        self.assertIn(("gdactl_job_ranks", "2"), values)
        self.assertEqual(values.count(("gdactl_rank_up", "1")), 2)
        self.assertIn(f'pid="{pids[1]}"', "".join(sample[2] for sample in samples))
        self.assertIn(self.name, self.gdactl("status", "--format", "prometheus").stdout)

    def test_ranks_that_do_not_join_and_jobs_of_one_name(self):
        command = ["sh", "-c", "echo ready $$; exec sleep 600"]
        pids = self.start(2, command).pids(2)
        ranks = self.status(self.name)["ranks"]
        self.assertEqual(
            [(r["state"], r["pid"]) for r in ranks], [("absent", pids[r]) for r in (0, 1)]
        )
        self.start(1, command).pids(1)
        self.assertIn("2 jobs are called", self.gdactl("stop", self.name, status=2).stderr)
        jobs = json.loads(self.gdactl("status", "--format", "json").stdout)["jobs"]
        self.assertEqual([job["size"] for job in jobs if job["name"] == self.name], [2, 1])


main()
