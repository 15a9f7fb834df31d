"""Runs jobs of the installed package: its calls, the manual, launchers, failures and Ctrl-C.

usage: test_jobs.py ENVIRONMENT/bin/gdactl
"""

import os
import signal
import subprocess
import sys
import time
import unittest
from pathlib import Path

from case import ENV, GDACTL, ROOT, ProgramCase, main

PYTHON = Path(GDACTL).with_name("python")
ENV |= {"GDA_MEMORY": "host", "GDA_TIMEOUT": "60s", "OPENBLAS_NUM_THREADS": "1"}
# Rank 0 waits in the call that it is given, for a rank 1 that never makes it.
WAITER = """
import gdactl, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
with gdactl.join() as comm:
    print(flush=True)
    if comm.rank == 1:
        exec(sys.stdin.readline())
    exec(sys.argv[1])
"""


class Jobs(ProgramCase):
    def start(self, rank, script, *args, **env):
        address = f"@python-{os.getpid()}-{time.monotonic_ns()}" if rank == 0 else self.address
        self.address = address
        env |= {"GDA_RANK": str(rank), "GDA_SIZE": "2", "GDA_ADDRESS": address}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [PYTHON, "-Ic", script, *args], env=ENV | env, text=True, **pipes
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def pair(self, call, **env):
        ranks = [self.start(rank, WAITER, call, **env) for rank in (0, 1)]
        for rank in ranks:
            self.assertEqual(rank.stdout.readline(), "\n")
        return ranks

    def last_words(self, process, told=""):
        return process.communicate(told, timeout=20)[1].splitlines()[-1]

    def interrupt(self, process):
        time.sleep(0.2)  # for it to begin its wait
        process.send_signal(signal.SIGINT)
        self.assertEqual(self.last_words(process), "KeyboardInterrupt")

    def test_calls(self):
        # With no other path, a window that the ranks cannot map is an error.
        program = PYTHON, "-I", Path(__file__).with_name("ranks.py")
        done = self.gdactl("run", "-n", 3, "--path", "mapped", "--", *program)
        self.assertEqual(len([x for x in done.stderr.splitlines() if x.endswith("OK")]), 3)

    def test_the_manual(self):
        sys.path.append(str(ROOT / "tests/docs"))
        from blocks import BLOCK

        env = {"PATH": f"{PYTHON.parent}:{ENV['PATH']}"}
        env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        for block in BLOCK.finditer((ROOT / "docs/python.md").read_text()):
            if block[1] == "file":
                (self.scratch / block[2]).write_text(block[5])
        for command, ranks, total in [
            ("python sum.py", 1, 1),
            ("gdactl run -n 2 -- python sum.py", 2, 3),
            ("mpirun --oversubscribe -np 2 python sum.py", 2, 3),
        ]:
            printed = self.run_program(*command.split(), env=env, cwd=self.scratch).stdout
            for rank in range(ranks):
                self.assertIn(f"rank {rank} has {total}.0", printed)

    def test_ctrl_c_ends_a_wait_and_the_peer_is_told(self):
        for call in "comm.barrier()", "comm.window(8)", "comm.close()":
            with self.subTest(call):
                waiter, peer = self.pair(call)
                self.interrupt(waiter)
                told = self.last_words(peer, "comm.barrier()\n")
                self.assertRegex(told, "AbortedError: .*rank 0 .*KeyboardInterrupt")

    def test_ctrl_c_ends_a_join(self):
        waiter = self.start(0, WAITER.replace("with gdactl", "print(flush=True)\nwith gdactl"))
        waiter.stdout.readline()
        self.interrupt(waiter)

    def test_a_programs_own_handler_loses_no_call(self):
        waiter, peer = self.pair(
            "signal.signal(signal.SIGINT, lambda *_: print('noted')); print(flush=True);"
            "comm.barrier()"
        )
        waiter.stdout.readline()
        time.sleep(0.1)
        waiter.send_signal(signal.SIGINT)
        time.sleep(0.3)
        peer.communicate("\n", timeout=20)
        self.assertEqual(waiter.communicate(timeout=20), ("noted\n", ""))
        self.assertEqual((waiter.returncode, peer.returncode), (0, 0))

    def test_an_exception_reaches_the_peer(self):
        waiter, peer = self.pair("comm.barrier()")
        self.assertEqual(self.last_words(peer, "raise KeyError(7)\n"), "KeyError: 7")
        self.assertRegex(self.last_words(waiter), "AbortedError: .*rank 1 .*KeyError: 7")

    @unittest.skipIf(any(Path("/sys/class/infiniband").glob("*")), "there is an RDMA NIC")
    def test_a_fallback_is_a_warning(self):
        ranks = self.pair("comm.close()", GDA_TEAM_SIZE="1", GDA_INTERFACE="lo")
        for rank in reversed(ranks):
            self.assertRegex(self.last_words(rank), "RuntimeWarning: .* verbs path falls back: .+")

    def test_close_warns_of_a_later_one_and_repeats_none(self):
        lose = (
            "lib = gdactl._library.lib; real = lib.gda_comm_passed_over; "
            "lib.gda_comm_passed_over = lambda h, path: b'lost' if path == 8 else real(h, path)"
        )
        for rank in reversed(self.pair(lose, GDA_TEAM_SIZE="1", GDA_INTERFACE="lo")):
            said = rank.communicate(timeout=20)[1]
            self.assertEqual(said.count("the tcp path falls back: lost"), 1, said)
            self.assertLessEqual(said.count("the verbs path falls back"), 1, said)

    def test_so_is_a_change_of_teams(self):
        told = "import gdactl; gdactl._library.lib.gda_private_lacks_peer_access = lambda _: True"
        env = {"GDA_TEAM_SIZE": "1", "GDA_PATH": "mapped,tcp", "GDA_INTERFACE": "lo"}
        ranks = [self.start(rank, told + WAITER, "", **env) for rank in (0, 1)]
        for rank in reversed(ranks):
            self.assertRegex(self.last_words(rank), "RuntimeWarning: .* mapped path falls back: .+")

    def test_a_death_is_named(self):
        waiter, peer = self.pair("comm.barrier()")
        peer.kill()
        self.assertRegex(self.last_words(waiter), "AbortedError: .*rank 1")


if __name__ == "__main__":
    main()
