"""Drives the ranks of scripted.c."""

import queue
import subprocess
import threading
from pathlib import Path

from jobs import SUBJECT, TIMEOUT, Case, start_process

SCRIPTED = str(Path(SUBJECT).with_name("job-scripted"))


class Rank:
    def __init__(self, command, env):
        env = {"GDA_MEMORY": "host", "GDA_INTERFACE": "lo"} | env
        self.process = start_process(command, env, subprocess.PIPE)
        self.answers = queue.Queue()
        self.warnings = queue.Queue()
        self.told = []
        threading.Thread(target=self.read, daemon=True).start()

    def read(self):
        with self.process.stdout as pipe:
            for line in pipe:
                (self.warnings if line.startswith("warning") else self.answers).put(line.strip())
        self.answers.put("ended")

    def tell(self, *calls):
        self.told += [call[:24] for call in calls]
        self.process.stdin.write("".join(f"{call}\n" for call in calls))
        self.process.stdin.flush()

    def answer(self):
        try:
            return self.answers.get(timeout=TIMEOUT)
        except queue.Empty:
            raise AssertionError(f"it hangs, after {self.told}") from None

    def ask(self, call):
        self.tell(call)
        return self.answer()

    def make_id(self):
        made = self.ask("id")
        assert self.answer() == "ok", made
        return made.removeprefix("id ")

    def end(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()


class Scripted(Case):
    independent = True

    def rank(self, before=(), **env):
        rank = Rank([*before, SCRIPTED, *["independent"] * self.independent], self.mark | env)
        self.addCleanup(rank.end)
        self.assertEqual(rank.answer(), "ok")
        return rank

    def succeed(self, ranks):
        self.assertEqual([rank.answer() for rank in ranks], ["ok"] * len(ranks))

    def all(self, ranks, call):
        for rank in ranks:
            rank.tell(call)
        self.succeed(ranks)

    def join(self, ranks, comm=0, where=None):
        where = where or ranks[0].make_id()
        for number, rank in enumerate(ranks):
            rank.tell(f"join {comm} {number} {len(ranks)} {where}")
        self.succeed(ranks)
        return ranks

    def world(self, size, **env):
        return self.join([self.rank(**env) for _ in range(size)])
