"""Starts and watches jobs. Each test file is run as: FILE GDACTL SUBJECT [MORE...]."""

import ctypes
import fcntl
import json
import os
import queue
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

from case import ENV, GDACTL, ProgramCase

SUBJECT = sys.argv[2]
TIMEOUT = int(os.environ.get("TEST_TIMEOUT", "60"))
for name in [name for name in ENV if name.startswith(("SLURM_", "PMI", "OMPI_", "MASTER_"))]:
    del ENV[name]

ENV["TSAN_OPTIONS"] = ENV.get("TSAN_OPTIONS", "") + ":atexit_sleep_ms=0"

# Where it may, the test takes a network of its own, in which `gdactl status` finds no other job.
CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
if ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0:
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

# What a shell, ssh, srun or mpirun would be tempted to change.
AWKWARD = [
    "two  words",
    "'single' \"double\" `back`",
    "$(touch pwned) $HOME ${x:-y}",
    "",
    "-x",
    ":",
    "a\nb\tc\\n\\",
    "*; | & > < # ~ % , = !",
    "é ☃ \x1b[31m",
    "null",
]
ECHO = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"


def subject(**options):
    return [SUBJECT, *(f"{name}={value}" for name, value in options.items())]


def blames(rank):
    """Matches the errors of the service and of the transports that lay a failure on the rank."""
    return rf"rank {rank} \(|connection to rank {rank}\b"


def wait_for(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}")
        time.sleep(0.02)
    return result


def by_rank(output, word):
    """What follows the word on each rank's last line that begins with it."""
    found = re.findall(rf"^\[(\d+)\] {word} ?(.*)$", output, re.MULTILINE)
    return {int(rank): rest for rank, rest in found}


def marked(mark):
    """The living processes that have the mark in their environment."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            if mark.encode() in path.read_bytes():
                found.append(int(path.parent.name))
        except OSError:
            continue
    return found


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[1])


def start_process(command, env, stdin):
    """With its stdout and stderr in one pipe."""
    both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, stdin=stdin, encoding="utf-8", env=ENV | env, **both)


class Running:
    """A process in the background, with its stdout and stderr in one list of timed lines."""

    def __init__(self, command, env):
        self.process = start_process(command, env, subprocess.DEVNULL)
        self.deadline = time.monotonic() + TIMEOUT
        self.lines = []
        self.times = []
        self.pending = queue.Queue()
        threading.Thread(target=self.read, daemon=True).start()

    def read(self):
        with self.process.stdout as pipe:
            for line in pipe:
                self.pending.put((time.monotonic(), line))
        self.pending.put((0, None))

    @property
    def output(self):
        return "".join(self.lines)

    def take(self):
        try:
            when, line = self.pending.get(timeout=max(0, self.deadline - time.monotonic()))
        except queue.Empty:
            raise AssertionError(f"it hangs, after:\n{self.output}") from None
        if line is not None:
            self.lines.append(line)
            self.times.append(when)
        return line

    def until(self, pattern, count=1):
        """Reads until so many lines match, and returns when the last of them came."""
        while len(re.findall(pattern, self.output, re.MULTILINE)) < count:
            if self.take() is None:
                raise AssertionError(f"it ended without {count} of /{pattern}/:\n{self.output}")
        return self.times[-1]

    def pids(self, count):
        self.until(r"\bready \d+$", count)
        return {rank: int(pid) for rank, pid in by_rank(self.output, "ready").items()}

    def finish(self, status):
        while self.take() is not None:
            continue
        got = self.process.wait(TIMEOUT)
        assert got in (status if isinstance(status, tuple) else (status,)), (
            f"the status is {got}, not {status}:\n{self.output}"
        )
        assert "Sanitizer" not in self.output, self.output
        assert "WRONG" not in self.output, self.output
        return self.output


class Case(ProgramCase):
    def setUp(self):
        super().setUp()
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.mark = {"TEST_MARK": self.name}
        self.addCleanup(self.end_what_is_left)

    def end_what_is_left(self):
        for pid in marked(f"TEST_MARK={self.name}"):
            try:
                os.kill(pid, signal.SIGKILL)
            except ProcessLookupError:
                continue

    def nothing_is_left(self):
        try:
            wait_for(lambda: not marked(f"TEST_MARK={self.name}"), "the job's processes to end")
        except AssertionError as error:
            left = marked(f"TEST_MARK={self.name}")
            self.fail(f"{error}: {[Path(f'/proc/{pid}/cmdline').read_text() for pid in left]}")

    def job(self, ranks, command=None, env=None, dataplane=None, **keys):
        path = self.scratch / "job.yaml"
        keys = {"name": self.name, "ranks": ranks, "env": self.mark | (env or {})} | keys
        keys["dataplane"] = {"memory": "host"} | (dataplane or {})
        path.write_text(json.dumps(keys | ({"command": command} if command else {})))
        return path

    def spawn(self, command, env=None):
        running = Running(command, self.mark | (env or {}))
        self.addCleanup(running.process.wait)
        self.addCleanup(running.process.kill)
        return running

    def start(self, *args, **keys):
        return self.spawn([GDACTL, "run", self.job(*args, **keys)])

    def launch(self, *args, status=0, **keys):
        return self.gdactl("run", self.job(*args, **keys), status=status, timeout=2 * TIMEOUT)

    def status(self, *args):
        (job,) = json.loads(self.gdactl("status", *args, "--format", "json").stdout)["jobs"]
        return job

    def check_named(self, output, survivors, pattern):
        errors = by_rank(output, "error")
        self.assertEqual(sorted(errors), survivors, output)
        for message in errors.values():
            self.assertRegex(message, pattern, output)

    def check_cause(self, output, pattern):
        last = [line for line in output.splitlines() if line.startswith("gdactl: ")][-1]
        self.assertRegex(last, f"^gdactl: job {self.name} failed: .*{pattern}", output)

    def check_byte_for_byte(self, ranks, **keys):
        """Returns each rank's environment."""
        env = {f"AWKWARD_{i}": text for i, text in enumerate(AWKWARD)}
        path = self.job(ranks, [sys.executable, "-c", ECHO, *AWKWARD], env=env, **keys)
        output = self.gdactl("run", path, cwd=self.scratch, timeout=TIMEOUT).stdout
        seen = {rank: json.loads(line) for rank, line in by_rank(output, "").items()}
        self.assertEqual(sorted(seen), list(range(ranks)))
        for arguments, environment in seen.values():
            self.assertEqual(arguments, AWKWARD)
            self.assertEqual({name: environment[name] for name in env}, env)
            self.assertEqual(environment["PWD"], str(self.scratch))
            self.assertNotIn("GDA_KEY", environment)
        self.assertFalse((self.scratch / "pwned").exists())
        return [seen[rank][1] for rank in range(ranks)]

    def check_key_is_in_no_command_line(self, pid):
        environment = Path(f"/proc/{pid}/environ").read_bytes()
        key_file = re.search(rb"GDA_KEY_FILE=([^\0]+)", environment)[1].decode()
        key = Path(key_file).read_bytes().strip()
        self.assertEqual(len(key), 64)
        self.assertNotIn(key, environment)
        for each in marked(f"TEST_MARK={self.name}"):
            self.assertNotIn(key, Path(f"/proc/{each}/cmdline").read_bytes())
        return key.decode()

    def check_stopped_agent(self, processes, **keys):
        """Stops the agent's inner process, or both of them."""
        command = ["sh", "-c", "setsid sleep 600 & echo ready $$; wait"]
        job = self.start(1, command, dataplane={"liveness": "2s"}, **keys)
        pid = job.pids(1)[0]
        for _ in range(processes):
            pid = parent(pid)
            os.kill(pid, signal.SIGSTOP)
        self.check_cause(job.finish(1), "rank 0 .* is lost")
        self.nothing_is_left()

    def check_ends_cleanly(self, ranks, how, **keys):
        """Each rank has a child that has left its session and ignores SIGTERM."""
        script = '(trap "" TERM; exec setsid sleep 600) & exec "$@"'
        job = self.start(ranks, ["sh", "-c", script, "sh", *subject(steps=0, idle=0)], **keys)
        key = self.check_key_is_in_no_command_line(job.pids(ranks)[0])
        number = self.status(self.name)["id"]
        self.assertGreater(len(marked(f"TEST_MARK={self.name}")), 2 * ranks)
        job.process.send_signal(how)
        output = job.finish(-how if how == signal.SIGKILL else 1)
        if how != signal.SIGKILL:
            self.check_cause(output, f"interrupted by signal {how:d}")
        self.nothing_is_left()
        self.assertNotIn(key, output)
        self.assertNotIn(number, Path("/proc/net/unix").read_text())
