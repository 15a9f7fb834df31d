"""Job files: their errors and limits, their schema, and the plans that --dry-run makes of them."""

import json
import re
import shlex

from case import GDACTL, ROOT, main, skip
from jobs import AWKWARD, Case

try:
    import jsonschema
    import yaml
except ImportError as error:
    skip(f"Python's {error.name} module is not installed")

SCHEMA = json.loads((ROOT / "schemas/job.schema.json").read_text())
CLUSTER = ROOT / "tests/topology/files/cluster.yaml"
LEAST = "ranks: 2\ncommand: [x]\n"
BOMB = "templates:\n  a0: &a0 [x, x]\n" + "".join(
    f"  a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40)
)

ERRORS = [
    ("command: [x]\n", "1:1: a job needs a number of ranks"),
    ("ranks: 2\n", "1:1: a job needs a command"),
    ("ranks: -2\ncommand: [x]\n", "1:8: ranks must be a whole number"),
    ("ranks: 8foo\ncommand: [x]\n", "1:8: ranks must be a whole number"),
    ("ranks: 2\ncommand: ./train --epochs 3\n", "2:10: command must be a list of words"),
    ("ranks: 2\ncommand: [x, [y]]\n", "2:14: a word of command must be text"),
    (f"ranks: 2\ncommand: [x, {'y' * 140000}]\n", "2:14: a word of command is longer"),
    (LEAST + "ranks: 3\n", "3:1: duplicate key"),
    (LEAST + "version: 2\nnew: 1\n", "3:10: version 2 is newer"),
    (LEAST + "host: a\n", "3:1: unknown key 'host' in a job; did you mean 'hosts'"),
    (LEAST + "launcher: pbs\n", "3:11: launcher must be one of"),
    (LEAST + "hosts: [a, b]\nlauncher: local\n", "4:11: the local launcher cannot reach 2"),
    (LEAST + "hosts: [a, a]\n", "3:12: the host 'a' is listed twice"),
    (LEAST + "hosts: [-oProxyCommand=x]\n", "3:9: .* cannot be a host's name"),
    (LEAST + "hosts: 'n[1-999999999999]'\n", "3:8: "),
    (LEAST + "hosts: a\nranks_per_host: 1\n", "1:8: 2 ranks do not fit on 1 host"),
    (LEAST + "hosts: ['a:1', 'b:0']\n", "1:8: the hosts have slots for 1 rank, not for 2"),
    (LEAST + "hosts: ['a:two']\n", "3:9: 'a:two' needs a number of slots"),
    (LEAST + "hosts: a\nhostfile: b\n", "4:11: give hosts or hostfile, not both"),
    (LEAST + "hostfile: nowhere\n", "3:11: .*nowhere: cannot open it"),
    (LEAST + "dataplane: {chanels: 2}\n", "3:13: .*did you mean 'channels'"),
    (LEAST + "dataplane: {timeout: 8foo}\n", "3:22: timeout: '8foo' is not a time"),
    (LEAST + "env: {GDA_CHANNELS: -2}\n", "3:21: GDA_CHANNELS: '-2' is not"),
    (LEAST + "env: {GDA_KEY: x}\n", "3:7: gdactl run sets GDA_KEY itself"),
    (LEAST + "env: [A=1]\n", "3:6: env must be a map"),
    (LEAST + 'env: {A: "a\\0b"}\n', "3:10: "),
    (LEAST + "topology: nowhere.yaml\n", "3:11: .*nowhere.yaml: cannot open it"),
    (LEAST + "bench: {operation: put}\n", "3:8: a job has a command or a bench section"),
    ("ranks: 2\nbench: {op: sum}\n", "2:8: bench needs an operation"),
    ("ranks: 2\nbench: {operation: put, iter: 3}\n", "2:25: .*did you mean 'iters'"),
    ("ranks: 2\nbench: {operation: put, maxbytes: 16777216T}\n", "2:35: .*too large"),
    ("ranks: 2\nbench: {operation: pairs, min-bandwidth: x}\n", "2:42: .*not a number of GB/s"),
    (LEAST + BOMB, r"\d+:\d+: .*limit"),
]

# Each gives n1 two ranks, and n2 one.
HOSTFILES = [
    "n1 slots=2\nn2 slots=1\n",
    "# rack 7\n\n  n1\tslots = 2 max_slots=4  # new\nhead slots=0\nn2 // old",
    "n1 max-slots=2\nn2\n",
    "n1:2\nn2:1\n",
    "n1\u00a02\nn2 1\n",
    "n1\nn2\nn1\n",
    "n1*2, n2\n",
    "n[1-2],\nn1\n",
]
HOSTFILE_ERRORS = [
    ("# none\n", "1:1: the file names no host"),
    ("n1\n n2 slots=-1\n", "2:2: 'slots=-1' needs a number of slots"),
    ("n1:2:ib0\n", "1:1: 'n1:2:ib0' cannot be a host's name"),
    ("n1 slots=\n", "1:1: 'slots=' needs a number of slots"),
    ("n1 solts=2\n", "1:1: gdactl has no use for 'solts=2'"),
    ("n1:2 slots=3\n", "1:1: 'n1:2' is also given 3 slots"),
    ("10.0.0.1 n1\n", "1:1: unexpected 'n1'"),
    ("slots=2\n", "1:1: 'slots=2' cannot be a host's name"),
    ("n1 user=-oProxyCommand\n", "1:1: .* cannot be a host's name"),
]
FLAG_ERRORS = [
    ("", "run needs JOB.yaml, or a command"),
    ("-n 2 --", "run needs JOB.yaml, or a command"),
    ("-- echo hello", "give a number of ranks with -n"),
    ("-n 0 -- x", "--ranks: '0'"),
    ("-n 2 echo hello", "a command to run goes after --"),
    ("-n 2 /bin/true", "write: gdactl run -n RANKS -- /bin/true"),
    ("-n 5 --hosts a:2,b:2 -- x", "slots for 4 ranks, not for 5"),
    ("--hosts a:0 -- x", "slots for 0 ranks"),
    ("--hosts , -- x", "the list of hosts is empty"),
    ("--hosts ./hosts -- x", "give --hostfile ./hosts"),
    ("--hosts a --hostfile b -- x", "not both"),
    ("--hosts n[1-2]:999999 -- x", "a job has at most"),
    ("-n 1 --timeout soon -- x", "--timeout: 'soon'"),
]

# Every key is tried with every one of these.
VALUES = [
    *[None, -1, 0, 1, 3, 2.5, "", "2", "yes", "ssh", "a b", "n[1-2]", "n[1", "n:80", "n:x:"],
    *[[], ["x"], ["x", 3], [[]], {}, {"a": 1}, {"a": []}, {"RANK": 1}, {"memory": "host"}],
    *[{"memory": "disk"}, {"operation": "put"}],
]


class Files(Case):
    def write(self, text, name="job.yaml"):
        path = self.scratch / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def plan(self, text, **more):
        done = self.gdactl("run", self.write(text), "--dry-run", "--format", "json", **more)
        return json.loads(done.stdout)

    def test_errors_have_places(self):
        for text, error in ERRORS:
            with self.subTest(text[:80]):
                path = self.write(text)
                done = self.gdactl("run", path, "--dry-run", status=2)
                self.assertRegex(done.stderr, f"^{re.escape(str(path))}:{error}")
                self.assertEqual(done.stdout, "")
                self.assertEqual(self.gdactl("validate", path, status=2).stderr, done.stderr)

    def test_files_as_other_systems_save_them(self):
        text = "ranks: '2'\nhosts:\nenv:\n  A: 010\n  B: é\n  C:\ncommand:\n- x\n- 1.0\n- ~\n"
        plan = self.plan(text)
        self.assertEqual(
            (plan["command"], plan["env"]), (["x", "1.0", "~"], ["A=010", "B=é", "C="])
        )
        for encoding in ("utf-8-sig", "utf-16", "cp1252"):
            self.assertEqual(self.plan(text.replace("\n", "\r\n").encode(encoding)), plan)

    def test_validate_tells_jobs_from_topologies(self):
        examples = sorted((ROOT / "contrib/examples").glob("*.yaml"))
        jobs = [path for path in examples if "\nranks:" in path.read_text()]
        topology = self.write("name: ranks-command\n", "t.yaml")
        done = self.gdactl("validate", "--format", "json", *jobs, topology)
        formats = [file["format"] for file in json.loads(done.stdout)["files"]]
        self.assertEqual([each == "job" for each in formats], [True] * len(jobs) + [False])
        self.assertGreaterEqual(len(jobs), 3)
        for path in jobs:
            jsonschema.validate(yaml.safe_load(path.read_text()), SCHEMA)

    def test_the_schema_agrees_with_the_reader(self):
        keys = [key for key in SCHEMA["properties"] if key not in ("topology", "hostfile")]
        jobs = [
            {"ranks": 1} | ({} if key == "bench" else {"command": ["x"]}) | {key: value}
            for key in keys
            for value in VALUES
        ]
        paths = [self.write(json.dumps(job), f"{i}.yaml") for i, job in enumerate(jobs)]
        results = json.loads(self.gdactl("validate", "--format", "json", *paths, status=2).stdout)
        validator = jsonschema.Draft7Validator(SCHEMA)
        outcomes = zip(jobs, results["files"], strict=True)
        self.assertEqual(
            [job for job, file in outcomes if validator.is_valid(job) != file["valid"]], []
        )

    def test_the_schema_has_every_key(self):
        def keys(text):
            error = self.gdactl("validate", self.write(LEAST + text), status=2).stderr
            return sorted(error.split("its keys are ")[1].strip().split(", "))

        settings = SCHEMA["properties"]["dataplane"]["propertyNames"]["enum"]
        self.assertEqual(keys("zzzzzzzz: 1"), sorted(SCHEMA["properties"]))
        self.assertEqual(keys("dataplane: {zzzzzzzz: 1}"), sorted(settings))

    def test_the_manual_agrees_with_the_table_of_settings(self):
        page = (ROOT / "docs/settings.md").read_text()
        rows = re.findall(r"(?m)^\| `--([\w-]+)` \| `(GDA_\w+)` \| (.*) \| (.*) \|$", page)
        keys = SCHEMA["properties"]["dataplane"]["propertyNames"]["enum"]
        self.assertEqual(sorted(row[0] for row in rows), sorted([*keys, "topology"]))
        flags = self.gdactl("bench", "--help").stdout
        # A count's range is in the message that refuses -1.
        paths = [self.write(f"{LEAST}env: {{{row[1]}: '-1'}}", f"{row[0]}.yaml") for row in rows]
        files = json.loads(self.gdactl("validate", "--format=json", *paths, status=2).stdout)
        compared = 0
        for (name, variable, meaning, default), file in zip(rows, files["files"], strict=True):
            with self.subTest(name):
                self.assertEqual(variable, "GDA_" + name.upper().replace("-", "_"))
                self.assertEqual(self.gdactl("--version", env={variable: "1"}).stderr, "")
                (entry,) = re.findall(rf"(?s)--{name} .*?(?=\n +-|\n\n|$)", flags)
                for value in re.findall(r"\(default (\w+)\)", entry):
                    self.assertRegex(default, rf"^`?{value}\b")
                    compared += 1
                for most in re.findall(r"whole number from \d+ to (\d+)", file["error"] or ""):
                    self.assertRegex(f"{meaning} {default}", rf"\b{most}\b")
                    compared += 1
        self.assertGreaterEqual(compared, 12)

    def test_ranks_are_spread(self):
        def hosts(text, **more):
            plan = self.plan(f"command: [x]\naddress: localhost\n{text}", **more)
            return plan["launcher"], " ".join(
                f"{r['host']}/{r['local_rank']}" for r in plan["ranks"]
            )

        self.assertEqual(hosts("ranks: 4\nhosts: 'n[1-3]'"), ("ssh", "n1/0 n1/1 n2/0 n3/0"))
        self.assertEqual(hosts("ranks: 1\nhosts: 'n[1-3]'"), ("ssh", "n1/0"))
        self.assertEqual(
            hosts("ranks: 3\nhosts: [b, a, c]\nranks_per_host: 2"), ("ssh", "b/0 b/1 a/0")
        )
        allocation = {"SLURM_JOB_NODELIST": "g[09-10]"}
        self.assertEqual(hosts("ranks: 2", env=allocation), ("slurm", "g09/0 g10/0"))
        self.assertEqual(hosts("ranks: 1\nhosts: localhost"), ("local", "localhost/0"))

    def places(self, *words, **more):
        done = self.gdactl(
            "run", "--dry-run", "--format=json", "--address=localhost", *words, **more
        )
        return " ".join(rank["host"] for rank in json.loads(done.stdout)["ranks"])

    def test_flags_place_the_ranks(self):
        for flags, want in {
            "-n 4 --hosts a,b": "a a b b",
            "--hosts n[1,3]:2,b": "n1 n1 n3 n3 b",
            "-n 3 --hosts a:2,b:4,c:4": "a a b",
            "--hosts a,b,a": "a a b",
            "--hosts a:4,b --ranks-per-host 2": "a a b b",
            "--hosts me@a:2,2001:db8::2": "me@a me@a 2001:db8::2",
            "--hosts 2001:db8::[1-2]*1": "2001:db8::1 2001:db8::2",
            "--hosts 'a\nb c'": "a b c",
        }.items():
            self.assertEqual(self.places(*shlex.split(flags), "--", "x"), want, flags)
        path = self.write(LEAST + "hosts: ['a:1', 'b:2']\n")
        self.assertEqual(self.places("--", path), "a b")
        self.assertEqual(self.places(path, "-n", 3), "a b b")
        self.assertEqual(self.places(path, "--hosts", "c"), "c c")
        slurm = {"SLURM_JOB_NODELIST": "g[1-3]", "SLURM_TASKS_PER_NODE": "1(x2),2"}
        slurm["SLURM_GPUS_PER_TASK"] = "1"
        self.assertEqual(self.places("-n", 4, "--", "x", env=slurm), "g1 g2 g3 g3")

    def test_bad_flags(self):
        for flags, error in FLAG_ERRORS:
            self.assertIn(error, self.gdactl("run", "--dry-run", *flags.split(), status=2).stderr)

    def test_hostfiles(self):
        windows = [HOSTFILES[0].replace("\n", "\r\n").encode(e) for e in ("utf-8-sig", "utf-16")]
        for text in HOSTFILES + windows:
            path = self.write(text, "hosts")
            self.assertEqual(self.places("--hostfile", path, "--", "x"), "n1 n1 n2", text)
        self.write("n1:2 user=me\n", "hosts")
        self.assertEqual(self.places(self.write(LEAST + "hostfile: hosts\n")), "me@n1 me@n1")
        for text, error in HOSTFILE_ERRORS:
            words = ["--dry-run", "--hostfile", self.write(text, "hosts"), "--", "x"]
            self.assertRegex(self.gdactl("run", *words, status=2).stderr, f"/hosts:{error}")

    def test_the_plan_follows_the_topology(self):
        (self.scratch / "cluster.yaml").write_text(CLUSTER.read_text())
        text = (
            "ranks: 4\nhosts: 'node0[3-4]'\naddress: localhost\ntopology: cluster.yaml\ncommand: x"
        )
        devices = [(r["bus_id"], r["nics"], r["cpus"]) for r in self.plan(text)["ranks"]]
        far = ("0000:9b:00.0", ["mlx5_10:1"], "16-31")
        near = [("0000:1b:00.0", [nic], "0-15") for nic in ("mlx5_1:1", "mlx5_2:1")]
        self.assertEqual(devices, [near[0], far, near[1], far])
        table = self.gdactl("run", self.write(text), "--dry-run").stdout
        self.assertRegex(table, r"\n2 +node04 +0 +0 0000:1b:00.0 +mlx5_2:1 +0-15\n")
        done = self.gdactl("run", self.write(text.replace("3-4", "4-5")), "--dry-run", status=2)
        self.assertIn("node05", done.stderr)

    def test_the_printed_commands_are_the_real_ones(self):
        words = [word for word in AWKWARD if word.isprintable()]
        for launcher in ("ssh", "slurm", "mpi"):
            keys = {"launcher": launcher, "hosts": ["localhost"], "launcher_args": words}
            path = self.job(2, ["touch", "ran", *words], **keys)
            lines = self.gdactl("run", path, "--dry-run", cwd=self.scratch).stdout.splitlines()
            self.assertEqual(shlex.split(lines[lines.index("Each rank runs:") + 1])[2:], words)
            printed = shlex.split(lines[-1])
            spy = self.write('#!/bin/sh\nprintf "%s\\0" "$@" >"$0.args"\n', printed[0])
            spy.chmod(0o755)
            self.gdactl("run", path, status=1, env={"PATH": str(self.scratch)})
            real = re.sub(r"1:\d+", "1:PORT", spy.with_suffix(".args").read_text())
            self.assertEqual(real.split("\0")[:-1], printed[1:])
            self.assertIn(GDACTL, real)
        self.assertFalse((self.scratch / "ran").exists())


main()
