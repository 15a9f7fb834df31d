"""Open MPI's mpirun on this host: as the launcher of a job file, and by itself through PMIx."""

import signal

from case import GDACTL, main
from cluster import need
from jobs import SUBJECT, Case, subject

need("mpirun")
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", "-x", "GDA_MEMORY=host"]
LOOPBACK = ["--mca", "oob_tcp_if_include", "lo"]


class Mpi(Case):
    def test_a_job_file(self):
        self.check_byte_for_byte(2, launcher="mpi", launcher_args=LOOPBACK)
        self.check_ends_cleanly(2, signal.SIGKILL, launcher="mpi", launcher_args=LOOPBACK)

    def test_bench_through_pmix(self):
        bench = [GDACTL, "bench", "all_reduce", "-b", "64", "-e", "64", "-g", "1"]
        output = self.spawn([*MPIRUN, *LOOPBACK, "-np", "3", *bench]).finish(0)
        self.assertRegex(output, r"Rank +2 ")
        self.assertEqual(output.count("Out of bounds values : 0 OK"), 1)

    def test_joining_twice(self):
        output = self.spawn([*MPIRUN, *LOOPBACK, "-np", "2", *subject(joins=2)]).finish(0)
        self.assertEqual(output.count("done 0:mapped 1:self"), 2)

    def test_a_rank_that_never_arrives_is_named(self):
        for absent in (0, 1):
            script = f'[ "$PMIX_RANK" = {absent} ] && exec sleep 600; GDA_TIMEOUT=1s exec "$0"'
            job = self.spawn([*MPIRUN, *LOOPBACK, "-np", "2", "sh", "-c", script, SUBJECT])
            self.assertIn(f"error rank {absent} did not join", job.finish(1))


main()
