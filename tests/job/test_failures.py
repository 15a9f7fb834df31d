"""Ranks that die, stop, dawdle or never come, and survivors that go on."""

import os
import signal
import time

from case import main
from jobs import SUBJECT, Case, blames, by_rank, subject
from scripts import Scripted


class Failures(Case):
    def test_a_killed_rank_is_named(self):
        for path, victim, split in (("mapped", 0, 0), ("tcp", 2, 0), ("mapped", 3, 1)):
            with self.subTest(path=path, split=split):
                # Only the death itself can end the wait.
                slow = {"path": path, "liveness": "1h"}
                job = self.start(4, subject(steps=0, split=split), dataplane=slow)
                os.kill(job.pids(4)[victim], signal.SIGKILL)
                killed = time.monotonic()
                print(f"{path}: told in {job.until(' error ', 3) - killed:.3f} s")
                output = job.finish(1)
                self.check_named(output, sorted({0, 1, 2, 3} - {victim}), blames(victim))
                self.check_cause(output, rf"rank {victim} \(on .*\) was killed by signal 9")
                self.nothing_is_left()

    def test_a_stopped_rank_is_named(self):
        job = self.start(3, subject(steps=0), dataplane={"liveness": "2s"})
        os.kill(job.pids(3)[1], signal.SIGSTOP)
        output = job.finish(1)
        self.check_named(output, [0, 2], "rank 1 .* has been silent for 1.6 s")
        self.check_cause(output, "rank 1 .* is stopped or cut off")
        self.nothing_is_left()

    def test_a_script_does_not_hide_a_death(self):
        for script in ('"$@" | cat', '"$@"; exec sleep 600'):
            done = self.launch(2, ["sh", "-c", script, "sh", *subject(steps=0, inside=1)], status=1)
            self.check_cause(done.stderr, r"rank 1 \(process .* has died")

    def test_an_exit_without_leaving_is_no_death(self):
        self.launch(1, subject(quit=0))

    def test_a_rank_that_is_stopped_before_it_joins(self):
        command = ["sh", "-c", '[ "$RANK" = 0 ] || kill -STOP $$; exec "$0"', SUBJECT]
        done = self.launch(2, command, dataplane={"liveness": "2s"}, status=1)
        self.check_cause(done.stderr, r"rank 1 \(on .*\) is stopped")

    def test_a_slow_rank_is_not_dead(self):
        done = self.launch(2, subject(steps=3, slow=1, after=2500000), dataplane={"liveness": "2s"})
        self.assertEqual(sorted(by_rank(done.stdout, "done")), [0, 1])

    def test_a_rank_that_never_enters_is_named(self):
        quick = {"path": "tcp", "timeout": "2s", "liveness": "3s"}
        done = self.launch(4, subject(steps=0, idle=2), dataplane=quick, status=1)
        self.check_named(done.stdout, [0, 1, 3], "for rank 2 |rank 2 never entered")
        self.check_cause(done.stderr, "rank 2 never entered the collective")
        self.nothing_is_left()

    def test_a_rank_that_ends_without_joining_is_named(self):
        done = self.launch(3, ["sh", "-c", '[ "$RANK" = 1 ] || exec "$0"', SUBJECT], status=1)
        self.assertRegex(done.stdout, r"error rank 1 \(on .*\) exited with status 0")
        self.check_cause(done.stderr, "rank 1 .* exited with status 0")


class Blame(Scripted):
    independent = False

    def test_a_rank_that_leaves_early_is_named_before_the_timeout(self):
        ranks = self.world(3, GDA_LIVENESS="2s")
        for rank, call in zip(ranks, ["reduce 0 1", "reduce 0 1", "leave 0"], strict=True):
            rank.tell(call)
        for rank in ranks:
            self.assertRegex(rank.answer(), "rank 2 left early, .* all_reduce in which ranks 0, 1")

    def test_a_suspension_does_not_count_towards_the_timeout(self):
        calls = "reduce 0 1", "share 0 1"
        jobs = [self.world(2, GDA_TIMEOUT="1.5s") for _ in calls]
        for ranks, call in zip(jobs, calls, strict=True):
            ranks[0].tell(call)
        for how, seconds in ((None, 0.1), (signal.SIGSTOP, 2), (signal.SIGCONT, 0.3)):
            for rank in jobs[0] + jobs[1] if how else []:
                rank.process.send_signal(how)
            time.sleep(seconds)
        for ranks, call in zip(jobs, calls, strict=True):
            ranks[1].tell(call)
            self.succeed(ranks)
        self.assertIn("gave up waiting for rank 1", jobs[0][0].ask("reduce 0 1"))

    def test_joining_again_takes_its_timeout_and_no_more(self):
        for again, first in ((0, "status 0"), (1, "abort 0")):
            ranks = [self.rank(GDA_TIMEOUT="1s") for _ in range(2)]
            where = f"@{self.name}-{again}"
            self.join(ranks, where=where)
            if first.startswith("abort"):
                self.all([ranks[again]], first)
                ranks[again].ask("leave 0")
            start = time.monotonic()
            self.assertRegex(ranks[again].ask(f"join 1 {again} 2 {where}"), "join in time")
            self.assertTrue(0.9 < time.monotonic() - start < 10)


class Shrinking(Case):
    def check_survivors(self, done, ranks):
        finished = by_rank(done.stdout, "done")
        self.assertEqual(sorted(finished), ranks, done.stdout)
        for members in finished.values():
            self.assertEqual([int(each.split(":")[0]) for each in members.split()], ranks)
        self.assertRegex(done.stderr, f"gdactl: {len(ranks)} of . ranks go on")

    def test_rank_zero_dies_inside_a_collective(self):
        for path in ("mapped", "tcp"):
            command = subject(steps=0, inside=0, shrink=5)
            done = self.launch(4, command, shrink=True, dataplane={"path": path})
            self.check_named(done.stdout, [1, 2, 3], blames(0))
            self.check_survivors(done, [1, 2, 3])

    def test_a_second_rank_dies_during_the_shrink(self):
        # Before it asks, while it waits for the others, and while the communicator is made.
        for after in (0, 100000, 251000, 254000):
            with self.subTest(after):
                command = subject(steps=0, inside=0, shrinking=2, after=after, shrink=5)
                self.check_survivors(self.launch(4, command, shrink=True), [1, 3])

    def test_down_to_one(self):
        script = ["sh", "-c", '"$@" || exec sleep 600', "sh"]  # which must not hold the job
        command = script + subject(steps=0, inside=1, shrink=2)
        self.check_survivors(self.launch(2, command, shrink=True), [0])

    def test_a_dead_rank_is_replaced_as_often_as_stated(self):
        for deaths, restarts, ranks in ((0, 1, [0, 1, 2]), (2, 3, [0, 1, 2]), (2, 2, [1, 2])):
            with self.subTest(deaths=deaths, restarts=restarts):
                command = subject(steps=0, inside=0, shrink=5, grow=3, deaths=deaths)
                settings = {"bootstrap": "tree"} if restarts == 3 else {}
                done = self.launch(3, command, restarts=restarts, dataplane=settings)
                self.check_survivors(done, ranks)
                self.assertEqual(done.stderr.count("(Killed); restart "), restarts)
                self.assertEqual("rank 0 will not be restarted" in done.stdout, 0 not in ranks)

    def test_growing_to_fewer_ranks_than_live_is_refused(self):
        done = self.launch(3, subject(steps=0, inside=0, shrink=5, grow=1), shrink=True)
        self.assertEqual(done.stdout.count("it has more living ranks than that"), 2)
        self.check_survivors(done, [1, 2])

    def test_a_stopped_rank_is_replaced(self):
        command = subject(steps=0, shrink=5, grow=2)
        job = self.start(2, command, restarts=1, dataplane={"liveness": "3s"})
        os.kill(job.pids(2)[1], signal.SIGSTOP)
        self.assertEqual(sorted(by_rank(job.finish(0), "done")), [0, 1])

    def test_a_rank_that_dies_before_it_joins_is_waited_for(self):
        script = '[ "$RANK$TORCHELASTIC_RESTART_COUNT" != 10 ] && exec "$@"'
        command = ["sh", "-c", script, "sh", *subject(steps=2, shrink=2)]
        done = self.gdactl("run", self.job(2, command), "--restarts", "1")
        self.assertEqual(sorted(by_rank(done.stdout, "done")), [0, 1])
        done = self.gdactl("run", "-n", "1", "--restarts", "2", "--", "false", status=1)
        self.assertEqual(done.stderr.count("; restart "), 2)

    def test_a_replacement_that_is_not_taken_in_does_not_hold_the_job(self):
        done = self.launch(2, subject(steps=0, inside=1, shrink=5), restarts=1)
        self.check_survivors(done, [0])
        self.nothing_is_left()

    def test_only_where_the_file_allows_it(self):
        done = self.launch(2, subject(steps=0, inside=0, shrink=5), status=1)
        self.check_named(done.stdout, [1], "does not say 'shrink: true'")

    def test_a_death_that_nobody_gets_over_fails_the_job(self):
        done = self.launch(2, subject(steps=0, inside=0), shrink=True, status=1)
        self.check_cause(done.stderr, "rank 0 .* killed by signal 9")

    def test_a_rank_that_never_shrinks_does_not_hold_the_job(self):
        command = subject(steps=0, idle=1, shrink=1)
        done = self.launch(2, command, shrink=True, dataplane={"timeout": "2s"}, status=1)
        self.check_named(done.stdout, [0], "rank 1 did not call gda_job_shrink in time")
        self.nothing_is_left()


main()
