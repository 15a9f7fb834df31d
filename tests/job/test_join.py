"""Joining without `gdactl run`: by the GDA_* variables, as in Kubernetes, and by torchrun's."""

import json
import os
import signal
import socket

from case import GDACTL, main
from jobs import SUBJECT, Case, subject

KEY = "0123456789abcdef-not-a-secret"


def hold_port():
    """A socket with a port that others may bind too, but that is given to nobody by chance."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Join(Case):
    def setUp(self):
        super().setUp()
        self.port = self.enterContext(hold_port()).getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.key_file = self.scratch / "key"
        self.key_file.write_text(KEY + "\n")
        self.key_file.chmod(0o600)

    def rank(self, rank, size, command, **env):
        place = {"GDA_RANK": str(rank), "GDA_SIZE": str(size), "GDA_ADDRESS": self.address}
        return self.spawn(command, {"GDA_MEMORY": "host"} | place | env)

    def ranks(self, size, command, **env):
        ranks = [self.rank(rank, size, command, **env) for rank in range(size)]
        for rank in ranks:
            rank.until("^ready")
        return ranks

    def refusal(self, **env):
        return self.run_program(SUBJECT, status=1, env=env).stdout

    def test_alone(self):
        for env in ({}, {"MASTER_ADDR": "x"}, {"RANK": "0", "WORLD_SIZE": "1"}):
            done = self.run_program(SUBJECT, env=env | {"GDA_MEMORY": "host"})
            self.assertIn("done 0:self\n", done.stdout)

    def test_missing_variables_are_named(self):
        self.assertIn("also needs GDA_SIZE GDA_ADDRESS\n", self.refusal(GDA_RANK="0"))
        self.assertIn("also needs GDA_RANK GDA_SIZE\n", self.refusal(GDA_ADDRESS=self.address))
        self.assertIn("needs MASTER_ADDR MASTER_PORT\n", self.refusal(RANK="0", WORLD_SIZE="2"))
        self.assertIn(
            "GDA_RANK: '2' is not", self.refusal(GDA_RANK="2", GDA_SIZE="2", GDA_ADDRESS="@x")
        )
        self.assertIn("srun --mpi=pmix", self.refusal(SLURM_STEP_NUM_TASKS="2"))

    def test_keys(self):
        place = {"GDA_RANK": "0", "GDA_SIZE": "2", "GDA_TIMEOUT": "1s"}
        self.assertIn("beyond loopback", self.refusal(**place, GDA_ADDRESS=f"0.0.0.0:{self.port}"))
        place["GDA_ADDRESS"] = self.address
        self.assertNotIn("hunter2", self.refusal(**place, GDA_KEY="hunter2"))
        self.assertIn("16 to 4096 characters", self.refusal(**place, GDA_KEY="hunter2"))
        self.key_file.chmod(0o640)
        self.assertIn("chmod 600", self.refusal(**place, GDA_KEY_FILE=str(self.key_file)))

    def test_a_wrong_key_does_not_disturb_the_join(self):
        first = self.rank(0, 2, subject(), GDA_KEY_FILE=str(self.key_file))
        refused = self.rank(1, 2, subject(), GDA_KEY=KEY + "x").finish(1)
        self.assertIn("does not have this key", refused)
        self.assertNotIn(KEY, refused)
        self.assertIn("done 0:mapped 1:self", self.rank(1, 2, subject(), GDA_KEY=KEY).finish(0))
        first.finish(0)

    def test_duplicates_status_and_stop(self):
        ranks = self.ranks(2, subject(steps=0, shrink=1), GDA_KEY=KEY)
        for rank in (0, 1):
            self.assertIn(
                f"already has a rank {rank}", self.rank(rank, 2, subject(), GDA_KEY=KEY).finish(1)
            )
        self.assertIn("needs its key", self.gdactl("status", self.address, status=2).stderr)
        done = self.gdactl("status", self.address, "--format", "json", env={"GDA_KEY": KEY})
        (job,) = json.loads(done.stdout)["jobs"]
        self.assertEqual((job["state"], job["joined"]), ("running", 2))
        self.gdactl("stop", job["id"])
        for rank in ranks:
            self.assertRegex(rank.finish(1), "stopped by 'gdactl stop'\n.*cannot shrink.*stopped")

    def test_rank_zero_takes_the_service_with_it(self):
        for how, liveness in ((signal.SIGKILL, "1h"), (signal.SIGSTOP, "2s")):
            first, *others = self.ranks(3, subject(steps=0, shrink=1), GDA_LIVENESS=liveness)
            first.process.send_signal(how)
            for rank in others:
                self.assertRegex(rank.finish(1), r"(?s)error .*rank 0 \(.*cannot shrink")
            first.process.kill()
            first.process.wait()

    def test_rank_zero_may_finish_first(self):
        command = subject(early=0, steps=2, slow=1, after=2500000)
        for rank in [self.rank(rank, 3, command) for rank in range(3)]:
            self.assertNotIn("error", rank.finish(0))

    def test_an_exit_without_leaving_is_named(self):
        ranks = [self.rank(rank, 2, subject(steps=1 + 9 * rank, quit=0)) for rank in range(2)]
        ranks[0].finish(0)
        self.assertRegex(ranks[1].finish(1), r"error .*rank 0 \(")

    def test_a_child_does_not_hide_a_death(self):
        *others, last = self.ranks(3, subject(steps=0, fork=2, shrink=1), GDA_LIVENESS="1h")
        os.kill(last.process.pid, signal.SIGKILL)
        for rank in others:
            self.assertRegex(rank.finish(0), r"error .*rank 2 \(.*\ndone 0:\w+ 1:\w+\n")

    def test_torchruns_variables(self):
        command = [GDACTL, "bench", "all_reduce", "-b", "64", "-e", "64", "--memory", "host"]
        env = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": str(self.port)}
        ranks = [self.spawn(command, env | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
        self.assertRegex(ranks[0].finish(0), rf"Rank +1 .*Pid +{ranks[1].process.pid} ")
        self.assertEqual(ranks[1].finish(0), "")


main()
