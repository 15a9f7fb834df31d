"""`gdactl bench pairs` on one host. test_acceptance.py plants faults between hosts."""

import json
import os
import pty
import subprocess

import jsonschema
from case import ENV, GDACTL, ROOT, main
from jobs import Case

QUICK = ["bench", "pairs", "--memory", "host", "--size", "64K", "-n", "2"]
SCHEMA = json.loads((ROOT / "schemas/pairs.schema.json").read_text())


def saved_run(there, back, host=None):
    """With only the keys of the first release."""
    rank = {"host": host or os.uname().nodename, "gpu": None, "nics": [], "rail": None}
    rank |= {"sends_slowly": False, "receives_slowly": False}
    run = {"version": 1, "operation": "pairs", "size": 65536, "min_bandwidth": 0.0, "passed": True}
    run["ranks"] = [rank | {"rank": number} for number in range(2)]
    run["links"] = [
        {"from": a, "to": 1 - a, "path": "mapped", "bandwidth": figure, "slow": False}
        for a, figure in enumerate((there, back))
    ]
    return run


class Pairs(Case):
    def test_every_pair_is_measured_both_ways(self):
        for ranks, path in ((3, "tcp"), (4, "mapped")):
            done = self.gdactl(*QUICK, "--ranks", ranks, "--path", path, "--format", "json")
            result = json.loads(done.stdout)
            jsonschema.validate(result, SCHEMA)
            links = result["links"]
            pairs = [(a, b, path) for a in range(ranks) for b in range(ranks) if a != b]
            self.assertEqual([(link["from"], link["to"], link["path"]) for link in links], pairs)
            self.assertGreater(min(link["bandwidth"] for link in links), 0)
            self.assertGreater(min(link["latency"] for link in links), 0)
            self.assertEqual([kind["links"] for kind in result["summary"]], [len(pairs)])

    def test_a_minimum_that_nothing_reaches(self):
        done = self.gdactl(*QUICK, "--ranks", 3, "--min-bandwidth", 1000000, status=1)
        self.assertRegex(done.stdout, r"\n +1 +[\d.]+\* +- +[\d.]+\* ")
        self.assertIn("6 of 6 links are slow", done.stdout)
        self.assertNotIn("Slow rank", done.stdout)
        self.assertEqual(done.stderr.splitlines()[-1], "gdactl: links below --min-bandwidth: 6")

    def test_a_comparison_with_a_saved_run(self):
        path, run = self.scratch / "saved.json", saved_run(1e-6, 1e6)
        jsonschema.validate(run, SCHEMA)
        path.write_text(json.dumps(run, indent=1), encoding="utf-16", newline="\r\n")
        words = [*QUICK, "--ranks", 2, "--baseline", path]
        table = self.gdactl(*words).stdout
        self.assertIn("1 of 2 links are slower than in the baseline", table)
        self.assertRegex(table, r"Slower than before: rank 1 .* to rank 0 .*baseline is 1e\+06")
        done = self.gdactl(*words, "--strict", "--format", "json", status=1)
        result = json.loads(done.stdout)
        self.assertEqual([link["regressed"] for link in result["links"]], [False, True])
        self.assertFalse(result["passed"])
        self.assertIn("links slower than in --baseline: 1", done.stderr)

    def test_bad_baselines(self):
        path, good = self.scratch / "saved.json", saved_run(1, 1)
        for text, status, message in (
            ("# GB/s from each row", 2, "saved.json:1:1: .*save a run with -J"),
            (json.dumps(good | {"operation": "put"}), 2, "not a result of 'gdactl bench pairs'"),
            (json.dumps(good | {"version": 2}), 2, "its version is 2"),
            (json.dumps(good | {"ranks": good["ranks"][:1]}), 2, "link 0 needs two of the ranks"),
            (json.dumps(saved_run(1, 1, "elsewhere")), 1, "no link between ranks on this job's"),
        ):
            path.write_text(text)
            done = self.gdactl(*QUICK, "--baseline", path, "-J", path, status=status)
            self.assertRegex(done.stderr, message)
            self.assertEqual(list(self.scratch.iterdir()), [path])

    def test_a_terminal_shows_the_progress(self):
        ours, theirs = pty.openpty()
        with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
            command = [GDACTL, *QUICK, "--ranks", "2"]
            subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, env=ENV, check=True)
            self.assertIn(b"testing pairs, 0 of 1 rounds done\r\x1b[K", screen.read(4096))

    def test_ranks_that_cannot_set_up_are_dead(self):
        table = self.gdactl(*QUICK, "--nics", "nonesuch", status=1).stdout
        self.assertRegex(table, "Dead host: .*'nonesuch' matches no NIC")

    def test_bad_usage(self):
        for words in ("--min-bandwidth -2", "--min-bandwidth 8foo", "--size 0", "--ranks 1"):
            self.assertIn(words.split()[0], self.gdactl(*QUICK, *words.split(), status=2).stderr)
        self.assertIn("rails run between hosts", self.gdactl(*QUICK, "--rails", status=1).stderr)


main()
