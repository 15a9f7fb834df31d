"""gdactl shell on a terminal: completion, history and Ctrl-C. Usage: test_shell.py GDACTL"""

import os
import pty
import select
import signal
import sys
import tempfile
import unittest
from pathlib import Path

PROMPT = "gdactl> "


class Terminal:
    def __init__(self, home):
        self.seen = ""
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            os.chdir(home)
            env = {**os.environ, "HOME": str(home), "TERM": "dumb", "INPUTRC": "/dev/null"}
            os.execve(sys.argv[1], ["gdactl", "shell"], env)

    def type(self, keys, *answers):
        """Types, then waits for each answer in turn."""
        os.write(self.fd, keys.encode())
        for answer in answers:
            while answer not in self.seen:
                if not select.select([self.fd], [], [], 30)[0]:
                    raise AssertionError(f"no {answer!r} in {self.seen!r}")
                self.seen += os.read(self.fd, 4096).decode()
            self.seen = self.seen.split(answer, 1)[1]

    def wait(self):
        pid, self.pid = self.pid, None
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def close(self):
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            self.wait()
        os.close(self.fd)


class Shell(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.home = Path(folder.name)

    def start(self):
        terminal = Terminal(self.home)
        self.addCleanup(terminal.close)
        terminal.type("", PROMPT)
        return terminal

    def test_completion(self):
        (self.home / "my rack.yaml").write_text("name: rack7")
        terminal = self.start()
        terminal.type("top\tsh\t--fo\tj\t--fi\tmy\t\r", '"name": "rack7"', PROMPT)
        terminal.type("topology show --format=ya\t--file=my\t\r", 'name: "rack7"', PROMPT)

    def test_completion_after_its_own_words(self):
        (self.home / "racks").mkdir()
        (self.home / "racks/one.yaml").write_text("name: rack7")
        terminal = self.start()
        terminal.type("cd ra\t\r", PROMPT)
        terminal.type("gdactl top\tsh\t-f o\t\r", "rack7: no GPU", PROMPT)

    def test_history_outlives_the_shell(self):
        terminal = self.start()
        terminal.type("validate absent.yaml\r", "cannot open", PROMPT)
        terminal.type("\x04")
        self.assertEqual(terminal.wait(), 0)
        self.start().type("\x10\r", "absent.yaml: cannot open")

    def test_ctrl_c(self):
        os.mkfifo(self.home / "slow")
        terminal = self.start()
        terminal.type("validate slow\r")
        with open(self.home / "slow", "wb"):  # opens once the command is running
            terminal.type("\x03", "Interrupt", PROMPT)
        for _ in range(20):
            terminal.type("half a line", "half a line")
            terminal.type("\x03", PROMPT)
        terminal.type("help\r", "Commands:", PROMPT)
        terminal.type("exit\r")
        self.assertEqual(terminal.wait(), 0)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
