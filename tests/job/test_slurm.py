"""A real Slurm of two nodes: as the launcher of a job file, and by itself through PMIx."""

import signal
import subprocess

from case import ENV, GDACTL, main
from cluster import isolate, need, run_on_live_hosts, sh, start_on
from jobs import SUBJECT, TIMEOUT, Case, by_rank, subject, wait_for

need("slurmctld", "slurmd", "srun", "salloc", "munged", "mungekey", "nsenter")
FOLDER = isolate(["n1", "n2"])
ENV["SLURM_CONF"] = str(FOLDER / "slurm.conf")
(FOLDER / "slurm.conf").write_text(f"""ClusterName=test
SlurmctldHost=head
AuthInfo=socket={FOLDER}/munge.socket
StateSaveLocation={FOLDER}
SlurmdSpoolDir={FOLDER}/%n
SlurmctldPidFile={FOLDER}/head.pid
SlurmdPidFile={FOLDER}/%n.pid
SlurmctldLogFile={FOLDER}/head.log
SlurmdLogFile={FOLDER}/%n.log
TmpFS={FOLDER}/tmp
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SchedulerParameters=sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
SelectType=select/cons_tres
GresTypes=gpu
NodeName=n[1-2] CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
""")
(FOLDER / "gres.conf").write_text(f"Name=gpu File={FOLDER}/gpu[0-1]\n")
sh(f"""cd {FOLDER}; mkdir n1 n2 tmp; mknod gpu0 c 1 3; mknod gpu1 c 1 5
    mungekey -c -k munge.key
    munged -f --key-file=$PWD/munge.key -S $PWD/munge.socket --pid-file=$PWD/munge.pid \
        --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
    SLURM_CONF=$PWD/slurm.conf slurmctld""")
for node in ("n1", "n2"):
    start_on(node, ["slurmd"], f"mount -t tmpfs tmp {FOLDER}/tmp")
SINFO = ["sinfo", "--noheader", "--states=idle", "--format=%D"]
wait_for(
    lambda: subprocess.run(SINFO, env=ENV, capture_output=True, check=False).stdout == b"2\n",
    "Slurm",
)


class Slurm(Case):
    def test_arguments_and_variables(self):
        places = self.check_byte_for_byte(3, launcher="slurm", hosts=["n2", "n1"])
        self.assertEqual([env["SLURMD_NODENAME"] for env in places], ["n2", "n2", "n1"])

    def test_an_allocation_gives_the_hosts(self):
        done = self.run_program(
            "salloc", "-N2", GDACTL, "run", self.job(4, subject()), timeout=TIMEOUT
        )
        self.assertEqual(by_rank(done.stdout, "done")[1], "0:mapped 1:self 2:tcp 3:tcp")

    def test_ranks_get_the_gpus_that_were_asked_for_tasks(self):
        def gpus(*words):
            show = ["--", "printenv", "CUDA_VISIBLE_DEVICES"]
            return by_rank(self.run_program(*words, *show, timeout=TIMEOUT).stdout, "")

        for asked, ranks, want in (
            ("-n4 --gpus-per-task=1", 4, ["0,1"] * 4),
            ("-n3 --gpus-per-task=1", 3, ["0,1", "0,1", "0"]),
            ("--gpus=4 --ntasks-per-gpu=1", 4, ["0,1"] * 4),
        ):
            seen = gpus("salloc", "-N2", *asked.split(), GDACTL, "run", "-n", ranks)
            self.assertEqual(seen, dict(enumerate(want)), asked)
        queued = ["--launcher=slurm", "--launcher-args=--gpus-per-task 1"]
        self.assertEqual(gpus(GDACTL, "run", "-n2", *queued), {0: "0,1", 1: "0,1"})

    def test_a_node_that_srun_cannot_use_is_left_out(self):
        salloc = ["salloc", "--nodelist=n2"]
        ranks, dead = run_on_live_hosts(self, 2, salloc, hosts="n[1-2]")
        self.assertEqual((ranks, list(dead)), ({0: "n2 of 1"}, ["n1"]))
        self.assertIn("srun: error: ", dead["n1"])

    def test_a_failure(self):
        keys = {"launcher": "slurm", "ranks_per_host": 1}
        done = self.launch(2, subject(steps=0, inside=1), status=1, **keys)
        self.check_cause(done.stderr, r"rank 1 \(on n2\) was killed by signal 9")

    def test_a_killed_launcher_leaves_nothing(self):
        self.check_ends_cleanly(2, signal.SIGKILL, launcher="slurm", hosts="n[1-2]")

    def test_a_killed_launcher_leaves_the_queue(self):
        def queued():
            return self.run_program("squeue", "--noheader", f"--name={self.name}").stdout

        job = self.start(1, subject(), launcher="slurm", launcher_args=["--begin=now+3600"])
        job.until("queued and waiting")
        self.assertTrue(queued())
        job.process.kill()
        self.nothing_is_left()
        wait_for(lambda: not queued(), "Slurm to forget the job")

    def test_bench_through_pmix(self):
        bench = [GDACTL, "bench", "all_reduce", "-b", "64", "-e", "64", "--memory", "host"]
        output = self.spawn(["srun", "--mpi=pmix", "-N2", "-n4", *bench]).finish(0)
        self.assertRegex(output, r"Rank +3 .* on +n2")
        self.assertEqual(output.count("Out of bounds values : 0 OK"), 1)

    def test_tasks_without_pmix_are_refused(self):
        self.assertIn("srun --mpi=pmix", self.spawn(["srun", "-n2", SUBJECT]).finish(1))


main()
