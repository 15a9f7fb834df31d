"""`gdactl bench pairs` on one host. test_hosts.py plants slow links between hosts."""

import json

from case import main
from jobs import Case

QUICK = ["bench", "pairs", "--memory", "host", "--size", "64K", "-n", "2"]


class Pairs(Case):
    def test_every_pair_is_measured_both_ways(self):
        for ranks, path in ((3, "tcp"), (4, "mapped")):
            done = self.gdactl(*QUICK, "--ranks", ranks, "--path", path, "--format", "json")
            links = json.loads(done.stdout)["links"]
            pairs = [(a, b, path) for a in range(ranks) for b in range(ranks) if a != b]
            self.assertEqual([(link["from"], link["to"], link["path"]) for link in links], pairs)
            self.assertGreater(min(link["bandwidth"] for link in links), 0)

    def test_a_minimum_that_nothing_reaches(self):
        done = self.gdactl(*QUICK, "--ranks", 3, "--min-bandwidth", 1000000, status=1)
        self.assertRegex(done.stdout, r"\n +1 +[\d.]+\* +- +[\d.]+\* ")
        self.assertIn("6 of 6 links are slow", done.stdout)
        self.assertNotIn("Slow rank", done.stdout)
        self.assertEqual(done.stderr, "gdactl: links below --min-bandwidth: 6\n")

    def test_bad_usage(self):
        for words in ("--min-bandwidth -2", "--min-bandwidth 8foo", "--size 0", "--ranks 1"):
            self.assertIn(words.split()[0], self.gdactl(*QUICK, *words.split(), status=2).stderr)
        self.assertIn("rails run between hosts", self.gdactl(*QUICK, "--rails", status=1).stderr)


main()
