"""Independent ranks, which end, abort, pause and shrink in any order. The argument is how many
random histories to run."""

import os
import random
import signal
import socket
import sys
import time

from case import main
from jobs import TIMEOUT
from scripts import Scripted

SEEDS = int(sys.argv[3])
PATHS = [{"GDA_PATH": "mapped"}, {"GDA_PATH": "tcp"}]
# Longer than a departure takes to reach the waits.
NEWS = 0.3


class Departures(Scripted):
    def test_only_the_calls_that_need_a_rank_fail(self):
        ways = ("exit", "has ended"), ("abort 0", "on purpose"), ("leave 0", "has destroyed")
        for (how, cause), env in zip(ways, [*PATHS, PATHS[1]], strict=True):
            with self.subTest(how):
                gone, first, second, idle = ranks = self.world(4, **env)
                for number, rank in enumerate(ranks):
                    rank.tell(f"split 0 1 {int(number in (1, 2))}")
                self.succeed(ranks)
                # The others are still in the call that it has finished.
                gone.tell("reduce 0 500000", how)
                self.all(ranks[1:], "reduce 0 500000")
                second.tell("recv 0 1 100000")
                time.sleep(NEWS)
                first.tell("send 0 2 100000")
                self.succeed([first, second])

                # The first peer of this call is alive, and never sends.
                self.assertRegex(first.ask("recv2 0 3 0"), f"^error recv: rank 0 .*({cause}|ended)")
                self.assertRegex(second.ask("reduce 0 1"), f"^error .*rank 0 .*({cause}|ended)")
                self.all([first, second], "reduce 1 1000")
                self.all([first, second], "share 1 1")
                self.all([idle], "status 0")
                self.assertRegex(idle.ask("share 0 1"), "^error .*rank 0 ")

    def test_a_rank_that_cannot_connect_is_not_waited_for(self):
        # Only the neighbours of rank 2 have connected to it.
        ranks = self.world(4, GDA_PATH="tcp")
        ranks.pop(2).end()
        for rank in ranks:
            rank.tell("reduce 0 1")
        for rank in ranks:
            self.assertRegex(rank.answer(), "^error .*rank 2 ")

    def test_the_maker_of_the_id_may_leave_first(self):
        maker = self.rank()
        ranks = self.join([self.rank(), self.rank()], where=maker.make_id())
        self.assertEqual(maker.ask("exit"), "ended")
        self.all(ranks, "split 0 1 0")
        ranks[1].process.kill()
        self.assertRegex(ranks[0].ask("reduce 1 1"), r"^error all_reduce: rank 1 \(.* has ended")

    def test_destroying_waits_for_nobody(self):
        for env in PATHS:
            ranks = self.world(2, **env)
            self.all(ranks, "split 0 1 0")
            self.all([ranks[0]], "leave 0")
            self.all([ranks[1]], "leave 1")
            ranks[0].process.send_signal(signal.SIGSTOP)
            self.all([ranks[1]], "leave 0")
            ranks[0].process.send_signal(signal.SIGCONT)
            self.all([ranks[0]], "leave 1")

    def test_an_exchange_outlives_one_service_after_another(self):
        ranks = self.world(6)
        for rank in ranks[3:]:
            rank.tell("exclude 0 1 3 0 1 2", "share 1 1500")
        self.succeed(ranks[3:])
        for rank in ranks[:3]:
            time.sleep(0.02)
            rank.process.kill()
        self.succeed(ranks[3:])

    def test_a_rank_that_dies_with_the_service_is_found(self):
        ranks = self.world(3)
        ranks[0].process.send_signal(signal.SIGSTOP)
        ranks[2].end()
        ranks[0].end()
        self.assertRegex(ranks[1].ask("recv 0 2 1"), r"^error recv: rank 2 \(.* has ended")

    def test_a_paused_rank_is_reported_and_waited_for(self):
        for paused in (0, 1):
            ranks = self.world(2, GDA_LIVENESS="500ms")
            other = ranks[1 - paused]
            ranks[paused].process.send_signal(signal.SIGSTOP)
            other.tell("reduce 0 1")
            self.assertRegex(other.warnings.get(timeout=TIMEOUT), f"rank {paused} .* been silent")
            ranks[paused].process.send_signal(signal.SIGCONT)
            self.assertRegex(other.warnings.get(timeout=TIMEOUT), f"rank {paused} .* has resumed")
            ranks[paused].tell("reduce 0 1")
            self.succeed(ranks)

    def test_a_mismatch_still_reaches_every_rank(self):
        ranks = self.world(3)
        ranks[0].tell("send 0 1 1")
        self.assertIn("disagree on the count", ranks[1].ask("recv 0 0 2"))
        self.assertIn("disagree on the count", ranks[2].ask("reduce 0 1"))

    def test_bad_lists_of_ranks_lose_nothing(self):
        ranks = self.world(2)
        self.assertIn("cannot exclude itself", ranks[0].ask("exclude 0 1 1 0"))
        self.assertIn("cannot exclude rank 2", ranks[0].ask("exclude 0 1 1 2"))
        self.all(ranks, "exclude 0 1 0")
        self.all(ranks, "reduce 0 1")


class Joining(Scripted):
    def test_a_spent_id_is_an_error(self):
        rank = self.rank()
        spent = rank.make_id()
        self.join([rank], where=spent)
        for _ in range(2):  # while its communicator lives, and afterwards
            answer = rank.ask(f"join 1 0 1 {spent}")
            self.assertRegex(answer, r"127\.0\.0\.1:\d+: the id has been used|already has a rank")
            self.all([rank], "leave 0")

    def test_an_address_serves_one_join_after_another(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        ranks = [self.rank(), self.rank(), self.rank()]
        self.join(ranks, 0, address)
        self.join(ranks[:0:-1], 1, address)
        self.all(ranks, "reduce 0 1")
        self.all(ranks[1:], "reduce 1 1")

    def test_the_same_ranks_join_again_without_a_descriptor_or_a_thread(self):
        def used():
            folders = [f"/proc/{rank.process.pid}/{of}" for rank in ranks for of in ("fd", "task")]
            return [len(os.listdir(folder)) for folder in folders]

        def settles_at(most):
            deadline = time.monotonic() + TIMEOUT  # an id's service ends in the background
            while not (fits := all(map(int.__le__, used(), most))) and time.monotonic() < deadline:
                time.sleep(0.01)
            return fits

        ranks = self.world(3)
        before = used()
        for comm in range(1, 12):
            self.join(ranks, comm)
        self.assertTrue(settles_at(before), (before, used()))

        # They are still apart: from the one whose job they share, and from each other.
        self.all(ranks, "leave 0")
        self.all([ranks[1]], "abort 1")
        self.assertIn("on purpose", ranks[2].ask("recv 1 1 1"))
        self.all(ranks, "reduce 2 1")
        self.join(ranks[::-1], 0)
        ranks.pop(0).end()
        self.assertRegex(ranks[0].ask("recv 3 0 1"), r"^error recv: rank 0 \(")
        self.assertRegex(ranks[0].ask("recv 0 2 1"), r"^error recv: rank 2 \(")
        self.all(ranks, "exclude 4 12 1 0")
        self.all(ranks, "reduce 12 1")

    def test_ranks_that_disagree_on_the_bootstrap_are_told(self):
        for self.independent in False, True:
            ranks = [self.rank(GDA_BOOTSTRAP=shape) for shape in ("tree", "star")]
            where = ranks[0].make_id()
            for number, rank in enumerate(ranks):
                rank.tell(f"join 0 {number} 2 {where}")
            for rank in ranks:
                self.assertIn("the bootstrap: rank 1 has star, and rank 0 tree", rank.answer())

    def test_waiting_for_ranks_can_be_cancelled(self):
        ranks = self.world(2)
        waits = f"join 1 1 2 @{self.name}", f"join 1 0 2 {ranks[0].make_id()}", "exclude 0 1 0"
        for call in waits:
            ranks[0].tell(call)
            time.sleep(0.1)
            ranks[0].process.send_signal(signal.SIGUSR1)
            self.assertIn("cancelled", ranks[0].answer())
        self.all(ranks, "reduce 0 1")


class Histories(Scripted):
    """A communicator is its list of ranks, and the set of those that have gone from it."""

    def new(self, ranks):
        self.comms[len(self.comms)] = list(ranks), set()
        return len(self.comms) - 1

    def reduce(self, comm, then=None):
        """`then` is a rank and its next call, which must not fail the others' reduction."""
        ranks, gone = self.comms[comm]
        present = [rank for rank in ranks if rank not in gone]
        call = f"reduce {comm} {self.random.choice([1, 3000, 200000])}"
        for rank in present:
            rank.tell(call, *([then[1]] if then and then[0] is rank else []))
        for rank in present:
            self.assertRegex(rank.answer(), r"^error .*rank \d" if gone else "^ok$")
        if gone:
            gone.update(present)

    def depart(self, comm, rank):
        how = self.random.choice(["exit", "_exit", "kill", f"abort {comm}", f"leave {comm}"])
        if rank in self.comms[comm][1]:
            return
        self.reduce(comm, None if how == "kill" else (rank, how))
        if how == "kill":
            rank.process.kill()
        ended = rank.answer() == "ended"
        for number, (ranks, gone) in self.comms.items():
            if rank in ranks and (ended or number == comm):
                gone.add(rank)
                if ended or how.startswith("leave"):
                    self.without.add((number, rank))

    def pause(self, comm, rank):
        if (comm, rank) not in self.without:
            rank.process.send_signal(signal.SIGSTOP)
            time.sleep(0.05)
            rank.process.send_signal(signal.SIGCONT)

    def holders(self, comm):
        return [rank for rank in self.comms[comm][0] if (comm, rank) not in self.without]

    def shrink(self, comm, rank):
        rest = [each for each in self.holders(comm) if each is not rank] or self.holders(comm)
        out = [str(i) for i, each in enumerate(self.comms[comm][0]) if each not in rest]
        self.all(rest, " ".join([f"exclude {comm} {self.new(rest)} {len(out)}", *out]))

    def split(self, comm, _):
        ranks, gone = self.comms[comm]
        if gone:
            return
        colors = {rank: self.random.randrange(2) for rank in ranks}
        for color in sorted(set(colors.values())):
            part = [rank for rank in ranks if colors[rank] == color]
            made = self.new(part)
            for rank in part:
                rank.tell(f"split {comm} {made} {color}")
        self.succeed(ranks)

    def grow(self, comm, _):
        ranks = self.holders(comm)[:3] + [self.rank(**self.env)]
        self.join(ranks, self.new(ranks))

    def test_random_histories(self):
        steps = [self.depart, self.depart, self.pause, self.shrink, self.split, self.grow]
        for seed in range(SEEDS):
            with self.subTest(seed=seed):
                self.random, self.comms, self.without = random.Random(seed), {}, set()
                self.env = [*PATHS, {"GDA_TEAM_SIZE": "2"}][seed % 3]
                self.env = self.env | {"GDA_BOOTSTRAP": ["star", "tree"][seed % 2]}
                self.new(self.world(4, **self.env))
                for _ in range(10):
                    held = [comm for comm in self.comms if self.holders(comm)]
                    if held:
                        comm = self.random.choice(held)
                        self.random.choice(steps)(comm, self.random.choice(self.holders(comm)))
                for comm in self.comms:
                    self.reduce(comm)
            self.doCleanups()


main()
