"""What `gdactl status` says of waits, stragglers, bytes, and jobs that have ended."""

import json

from case import ENV, main
from jobs import SUBJECT
from observed import Observed


class Waits(Observed):
    def test_a_rank_that_does_not_come(self):
        self.check_absent_rank_is_named()
        table = self.gdactl("status", self.name).stdout
        self.assertRegex(table, r"(?m)^0 .* all_reduce .*, waits for rank 2$")
        self.assertRegex(table, "Rank 2 on .* holds up ranks 0-1: it has not entered their coll")
        # Each all-reduce sends two thirds of its bytes twice.
        sent = [rank["sent_bytes"] for rank in self.status(self.name)["ranks"]]
        self.assertEqual(sent, [8 * 4 // 3 + 16 * 4 // 3] * 2 + [8 * 4 // 3])

    def test_receives_and_signals_in_a_cycle(self):
        self.start(3, [SUBJECT, "receives"], dataplane=self.settings()).pids(3)
        seen = self.status_once(lambda job: all(rank["waits_for"] for rank in job["ranks"]))
        (finding,) = seen["findings"]
        self.assertIn("(0 -> 2 -> 1 -> 0): their calls do not match", finding["text"])

    def test_a_fallback(self):
        self.start(
            2, [SUBJECT, "receives"], dataplane=self.settings(path="verbs,tcp", nics="lo")
        ).pids(2)
        seen = self.status_once(lambda job: all(rank["paths"] for rank in job["ranks"]))
        self.assertRegex(
            seen["findings"][-1]["text"], "The verbs path was passed over on ranks 0-1: ."
        )

    def test_a_straggler(self):
        self.check_straggler_is_named()
        table = self.gdactl("status", self.name).stdout
        self.assertRegex(table, r"Rank 1 on .* is a straggler: on average it arrives [\d.]+ ms")
        metrics = self.gdactl("status", self.name, "--format", "prometheus").stdout
        self.assertRegex(metrics, r'gdactl_rank_late_microseconds\{.*rank="1"\} [1-9]')


class Ended(Observed):
    def setUp(self):
        super().setUp()
        self.addCleanup(ENV.update, ENV.copy())
        ENV["XDG_STATE_HOME"] = str(self.scratch / "state")

    def listed(self):
        jobs = json.loads(self.gdactl("status", "--all", "--format", "json").stdout)["jobs"]
        return [job for job in jobs if job["ended_at"]]

    def test_how_they_ended(self):
        self.launch(1, ["true"], name="good")
        self.launch(2, ["sh", "-c", f"{SUBJECT} mixed && exit $GDA_RANK"], status=1)
        self.assertEqual(
            [(job["name"], job["state"]) for job in self.listed()],
            [("good", "succeeded"), (self.name, "failed")],
        )
        table = self.gdactl("status", "-a").stdout
        self.assertRegex(table, f"{self.name} +- .* failed .* rank 1 .* with status 1")
        self.assertIn("exited with status 1", self.gdactl("status", self.name, status=1).stderr)
        calls = self.status("--all", self.name)["ranks"][1]["last_calls"]
        self.assertEqual([call["collective"] for call in calls], ["broadcast"])
        self.assertIn("succeeded at 20", self.gdactl("status", "--all", "good").stdout)

    def test_old_and_damaged_records_go(self):
        self.launch(1, ["false"], status=1)
        (record,) = (self.scratch / "state/gdactl/jobs").iterdir()
        for i in range(60):
            record.with_name(f"{i:012}-{i}").write_bytes(record.read_bytes()[: 20 * i])
        self.assertEqual([job["name"] for job in self.listed()], [self.name])
        self.launch(1, ["true"])
        self.assertEqual(len(list(record.parent.iterdir())), 50)
        self.assertEqual([job["state"] for job in self.listed()], ["failed", "succeeded"])


main()
