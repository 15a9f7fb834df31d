"""Ranks that meet a limit of the system, or another user."""

import hashlib
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

from case import main
from scripts import Scripted

MIB = 1 << 20


def limit(rank, kind, soft):
    """Returns the limits that it had."""
    hard = resource.prlimit(rank.process.pid, kind)[1]
    return resource.prlimit(rank.process.pid, kind, (soft, hard))


def leave_memory(rank, room):
    status = Path(f"/proc/{rank.process.pid}/status").read_text()
    limit(rank, resource.RLIMIT_DATA, int(re.search(r"VmData:\s*(\d+)", status)[1]) * 1024 + room)


class Limits(Scripted):
    independent = False

    def test_a_split_fails_on_every_rank_or_on_none(self):
        ranks = self.world(4)
        before = limit(ranks[2], resource.RLIMIT_NOFILE, 3)
        for number, rank in enumerate(ranks):
            rank.tell(f"split 0 1 {number % 2}")
        for rank in ranks:
            self.assertRegex(rank.answer(), "^error rank 2: [^:]*: Too many open files")
        limit(ranks[2], resource.RLIMIT_NOFILE, before[0])
        self.all(ranks, "split 0 1 0")
        self.all(ranks, "reduce 1 1")

    def test_a_service_without_room_for_its_ranks_refuses_them(self):
        maker, rank = self.rank(), self.rank()
        resource.prlimit(maker.process.pid, resource.RLIMIT_NOFILE, (40, 40))
        self.assertIn("raise the limit", rank.ask(f"join 0 0 40 {maker.make_id()}"))
        while (answer := maker.ask("id")).startswith("id"):
            maker.answer()
        self.assertIn("raise the limit", answer)

    def test_a_laggard_is_named_among_more_communicators_than_a_report_holds(self):
        ranks = self.world(2, GDA_LIVENESS="5s")
        for comm in range(1, 11):
            self.all(ranks, f"split 0 {comm} 0")
        self.all(ranks, "reduce 1 1")
        ranks[1].tell("leave 1")
        self.assertIn("rank 1 left early, and never entered", ranks[0].ask("reduce 1 1"))

    def test_threads_that_cannot_start_fail_the_communicator(self):
        ranks = self.world(2, GDA_BLOCKS="4")
        leave_memory(ranks[1], MIB)
        for rank in ranks:
            rank.tell("reduce 0 500000")
        for rank in ranks:
            self.assertRegex(rank.answer(), r"^error .*cannot start \d+ threads")

    def test_a_rank_without_memory_for_an_answer_says_so(self):
        ranks = self.world(2)
        leave_memory(ranks[1], 7 * MIB)  # for the records and the question, but not the answer
        for rank in ranks:
            rank.tell(f"much 0 {2 * MIB}")
        self.assertRegex(ranks[1].answer(), "^error .*rank 1 has run out of memory")

    def test_a_window_larger_than_a_file_may_be_is_an_error(self):
        ranks = self.world(2)
        limit(ranks[1], resource.RLIMIT_FSIZE, MIB)
        for rank in ranks:
            rank.tell(f"window 0 {2 * MIB}")
        for rank in ranks:
            self.assertRegex(rank.answer(), r"^error rank 1: .*\(ulimit -f\)")
        self.all(ranks, f"window 0 {MIB}")

    def test_tcp_raises_a_low_soft_limit_on_open_files(self):
        ranks = [self.rank(GDA_PATH="tcp", GDA_CHANNELS="4") for _ in range(8)]
        for rank in ranks:
            limit(rank, resource.RLIMIT_NOFILE, 32)
        self.all(self.join(ranks), "reduce 0 1")

    def test_a_cgroup_limits_windows(self):
        if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
            self.skipTest("it takes a mount namespace")
        own = Path("/proc/self/cgroup").read_text()
        versions = {
            "0::": (".", "memory.max", "memory.current", ""),
            ":memory:": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        }
        for mark, (folder, most, used, total) in versions.items():
            if mark not in own:
                continue
            script = f"""mount -t tmpfs made-up /sys/fs/cgroup; cd /sys/fs/cgroup
                mkdir -p {folder}; cd {folder}; echo {1000 * MIB} >{most}; echo {990 * MIB} >{used}
                echo {total}inactive_file {40 * MIB} >memory.stat
                echo {total}active_file {10 * MIB} >>memory.stat
                exec "$@" """
            (rank,) = self.join([self.rank(["unshare", "-rm", "sh", "-ec", script, "sh"])])
            self.assertIn(f": {60 * MIB} are available", rank.ask(f"window 0 {61 * MIB}"))
            self.all([rank], f"window 0 {20 * MIB}")

    def test_another_user_cannot_take_the_name_of_a_job(self):
        if os.geteuid():
            self.skipTest("it takes root to be another user")
        number = hashlib.sha256(f"@{self.name}".encode()).hexdigest()[:12]
        holder = f"""import os, signal, socket
os.setuid(65534)
held = socket.socket(socket.AF_UNIX)
held.bind("\\0gdactl-job-0-{number}")
held.listen()
print("ready", flush=True)
signal.pause()"""
        self.spawn([sys.executable, "-c", holder]).until("ready")
        ranks = self.join([self.rank(), self.rank()], where=f"@{self.name}")
        self.assertEqual(self.status(number)["id"], number)
        self.assertIn("already has a rank 0", self.rank().ask(f"join 0 0 2 @{self.name}"))
        self.all(ranks, "reduce 0 1")


main()
