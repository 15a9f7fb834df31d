"""gdactl plan. The collectives' tests hold its figures to real calls."""

import json

from case import ProgramCase, main


class Plan(ProgramCase):
    def plan(self, words, **more):
        return json.loads(self.gdactl("plan", *words.split(), "--format=json", **more).stdout)

    def test_a_tree_has_few_peers_and_long_messages(self):
        words = "all_reduce --hosts 16384 --ranks-per-host 8 --size 1G"
        tree = self.plan(f"{words} --reduce-order tree")
        self.assertEqual((tree["ranks"], tree["levels"]), (131072, [64, 64, 4]))
        self.assertEqual(tree["peers"], 63 + 63 + 3 + 1)
        self.assertGreaterEqual(tree["longest_message"], 10240)
        self.assertAlmostEqual(tree["bytes_sent"] / (2 << 27), 1, delta=0.02)
        self.assertEqual(self.plan(words, env={"GDA_REDUCE_ORDER": "tree"}), tree)
        self.assertEqual(self.plan(words)["peers"], 16383)

    def test_a_short_call_among_few_hosts_takes_one_trip(self):
        plan = self.plan("all_reduce --hosts 4 --size 8")
        self.assertEqual((plan["messages"], plan["bytes_sent"], plan["signals"]), (3, 24, 3))

    def test_a_short_call_among_many_hosts_goes_through_relays(self):
        for name in "all_reduce", "broadcast":
            self.assertLessEqual(self.plan(f"{name} --hosts 16 --size 8")["messages"], 6)

    def test_the_settings_shape_the_plan(self):
        alone = self.plan("all_gather --hosts 1 --size 1001")
        self.assertEqual((alone["algorithm"], alone["size"], alone["peers"]), ("one-shot", 1000, 0))
        self.assertEqual(self.plan("barrier --hosts 1 --team-size 3")["teams"], 3)
        plan = self.plan("alltoall --hosts 3 --ranks-per-host 2 --path tcp --blocks 5")
        self.assertEqual((plan["algorithm"], plan["blocks"], plan["peers"]), ("pairwise", 5, 5))
        self.assertEqual(self.plan("barrier --hosts 4")["peers"], 24)
        self.assertEqual(self.plan("barrier --hosts 4 --cross-nic off")["peers"], 3)
        unequal = self.plan("alltoall --hosts 2 --team-size 3 --cross-nic off")
        self.assertEqual((unequal["teams"], unequal["peers"]), (6, 5))

    def test_the_table_calls_its_time_an_estimate(self):
        self.assertRegex(self.gdactl("plan", "reduce").stdout, r"(?m)^Time .* us, estimated")

    def test_refusals(self):
        for words, status, text in [
            ("all_reduce --hosts 0", 2, "--hosts"),
            ("all_reduce --hosts 1048576", 2, "8388608 ranks, and the most is 1048576"),
            ("all_reduce --size 2T", 2, "the most is 1T"),
            ("all_reduce --reduce-radix 1", 2, "--reduce-radix"),
            ("alltoall --hosts 131072", 1, "too many to stage"),
        ]:
            self.assertIn(text, self.gdactl("plan", *words.split(), status=status).stderr)


main()
