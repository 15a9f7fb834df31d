"""A tree's inner ranks die at each step of set-up. The argument is how many steps lie between two
deaths, and 1 tries them all."""

import itertools
import os
import signal
import sys
import time

from case import main
from scripts import Scripted

STRIDE = int(sys.argv[3])
ENV = {"GDA_BOOTSTRAP": "tree", "GDA_TEAM_SIZE": "8"}
# Rank 8 has a parent on another host and a child on its own.
SIZE = 10
# Until its hello has gone out, the service cannot tell a rank that died from one that is late.
FIRST_SEND = 4


class Leaders(Scripted):
    independent = False

    def kill_at_each_step(self, victim):
        ranks = [self.rank(**ENV) for _ in range(SIZE - 1)]
        for send in itertools.count(FIRST_SEND + victim % STRIDE, STRIDE):
            doomed = self.rank(**ENV)
            self.all([doomed], f"doom 0 {send}")
            where = ranks[0].make_id()
            for number, rank in enumerate([*ranks[:victim], doomed, *ranks[victim:]]):
                rank.tell(f"join 0 {number} {SIZE} {where}", "share 0 1", "leave 0")
            answers = [[rank.answer() for _ in range(3)] for rank in ranks]
            if doomed.answer() == "ok":
                self.assertGreater(send, 50)
                return
            for joined, shared, _ in answers:
                first = shared if joined == "ok" else joined
                self.assertRegex(first, rf"^error .*rank {victim}\b(?!:)", f"at send {send}")

    def test_a_hosts_first_rank(self):
        self.kill_at_each_step(8)

    def test_the_root(self):
        self.kill_at_each_step(0)


class IndependentLeaders(Leaders):
    independent = True

    def test_a_stopped_parent_is_named_though_it_had_arrived(self):
        _, parent, child = self.world(3, **ENV, GDA_LIVENESS="500ms")
        self.all([parent, child], "timeout 0 3")
        self.all([parent, child], "exclude 0 1 1 0")
        parent.tell("share 1 1")
        time.sleep(0.2)
        parent.process.send_signal(signal.SIGSTOP)
        os.waitpid(parent.process.pid, os.WUNTRACED)
        self.assertIn("rank 0 did not arrive in time", child.ask("share 1 1"))

    def test_ranks_that_lose_all_successors_at_once_go_on_without_a_service(self):
        ranks = self.world(34, **ENV, GDA_BLOCKS="1")
        # The last two places of the succession, whose stride is 21.
        last = [ranks[13], ranks[26]]
        out = " ".join(str(number) for number in range(34) if number not in (13, 26))
        self.all(last, f"exclude 0 1 32 {out}")
        self.all(last, "reduce 1 1")
        for sent in signal.SIGSTOP, signal.SIGKILL:
            for rank in ranks:
                if rank not in last:
                    rank.process.send_signal(sent)
        for rank in last:
            self.assertIn("the job has no service", rank.ask("exclude 1 2 0"))
        self.all(last, "reduce 1 1000")


main()
