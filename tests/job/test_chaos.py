"""Kills a random rank at a random moment, set-up included. Nothing may hang, no wrong sum may pass
for a success, and every error must name that rank. Takes: GDACTL SUBJECT ROUNDS SEED PATH...

The RDMA paths run on the NIC model, which LD_LIBRARY_PATH and HWLOC_FSROOT must lead to."""

import collections
import os
import random
import sys

from case import main
from jobs import Case, blames, by_rank, subject

ROUNDS, SEED, PATHS = int(sys.argv[3]), int(sys.argv[4]), sys.argv[5:]


class Chaos(Case):
    def play(self, draw, path, tree):
        # In groups of two, five teams make three levels.
        ranks = 5 if tree else draw.randint(2, 5)
        victim, shrinks = draw.randrange(ranks), draw.random() < 0.5
        split = draw.random() < 0.25 and not tree
        survivors = sorted(set(range(ranks)) - {victim})
        command = subject(
            steps=0,
            count=draw.choice([1, 1000, 300000]),
            copies=int(tree),
            split=int(split),
            shrink=3 if shrinks else 0,
            doomed=victim,
            after=draw.randrange(draw.choice([60000, 400000])),
        )
        # Only the death itself can end a wait in time.
        settings = {"path": path, "liveness": "1h", "timeout": "1h"}
        settings |= {"reduce-order": "tree", "reduce-radix": 2, "bootstrap": "tree"} if tree else {}
        env = {"HWLOC_FSROOT": os.environ["HWLOC_FSROOT"]} if path in ("verbs", "direct") else {}
        job = self.start(ranks, command, env=env, shrink=shrinks, dataplane=settings)
        try:
            output = job.finish((0, 1))
        finally:
            job.process.kill()
        self.nothing_is_left()
        # A transport knows a rank by its number in the communicator, and the service by the job's.
        named = f"{blames(victim)}|{blames(victim // 2)}" if split else blames(victim)
        for message in by_rank(output, "error").values():
            self.assertRegex(message, named, (command, output))
        if job.process.returncode == 0:
            self.assertEqual(sorted(by_rank(output, "done")), survivors, (command, output))
            return "shrank"
        self.check_cause(output, rf"rank {victim} \(on .*\) was killed by signal 9")
        # Ranks that have not finished joining have no communicator to shrink.
        self.assertFalse(shrinks and by_rank(output, "ready"), (command, output))
        return "failed while working" if by_rank(output, "ready") else "failed in set-up"

    def test_rounds(self):
        for path in PATHS:
            outcomes = collections.Counter()
            for number in range(ROUNDS):
                with self.subTest(path=path, seed=SEED, round=number):
                    draw = random.Random(f"{SEED} {path} {number}")
                    outcomes[self.play(draw, path, tree=number % 3 == 2)] += 1
            print(path, dict(outcomes), flush=True)


main()
