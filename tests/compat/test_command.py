"""Gives the released gdactl and this tree's the same flags, variables and files, and compares.

What is new may be added: a command, a flag, a choice, a key. Messages may be reworded.
"""

import json
import re
import shlex
import subprocess
import sys
import unittest
import uuid

import machine
from case import ENV, skip
from jobs import wait_for  # and a network of our own, where `gdactl status` finds no other job
from release import NEW, NIC_MODEL, OLD, Case, output

try:
    import jsonschema
    import yaml
except ImportError as error:
    skip(f"Python's {error.name} module is not installed")

TOPOLOGIES = sorted(OLD.source.glob("tests/topology/files/*"))
CLUSTER = OLD.source / "tests/topology/files/cluster.yaml"

# Of these keys, only the types are compared.
SENTENCES = {"detail", "remedy", "reason", "error"}
MEASURED = {
    *("args", "gdactl_version", "start_time", "end_time", "pid", "blocks", "time", "alg_bw"),
    *("bus_bw", "bandwidth", "rate", "copy_share", "slow", "sends_slowly", "receives_slowly"),
}
SETTINGS = {
    "memory": "host",
    "path": "mapped,verbs",
    "channels": "3",
    "blocks": "2",
    "timeout": "90s",
    "liveness": "30s",
    "nics": "mlx5_1",
    "team-size": "1",
    "interface": "lo",
    "ports": "40000-40099",
    "gid": "3",
    "traffic-class": "4",
    "service-level": "1",
    "doorbell": "engine",
}


def variable(setting):
    return f"GDA_{setting.upper().replace('-', '_')}"


def differences(old, new, loose, exact, where=""):
    """Where `new` lacks a key of `old`, has another type, or outside `loose` keys another value."""
    if isinstance(old, dict) and isinstance(new, dict):
        yield from (f"{where}.{key} has gone" for key in old if key not in new)
        for key in (key for key in old if key in new):
            same = exact and key not in loose
            yield from differences(old[key], new[key], loose, same, f"{where}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and (len(old) == len(new) or not exact):
        for index, pair in enumerate(zip(old, new, strict=False)):
            yield from differences(*pair, loose, exact, f"{where}[{index}]")
    elif type(old) is not type(new) or (exact and old != new):
        yield f"{where} was {old!r}, and is {new!r}"


def command_line(tree):
    """Each command, flag and choice that --help names, and whether a flag takes a value."""
    for command in re.findall(r"(?m)^  (\w+(?: \w+)?) ", output(tree.gdactl, "--help")):
        yield command
        text = output(tree.gdactl, "help", *command.split())
        flag = ""
        pattern = r"(?m)^  (-\w,| {3}) (--[\w-]+)( [A-Z])?|One of:((?:\s+[\w-]+,)*\s+[\w-]+)"
        for letter, name, value, choices in re.findall(pattern, text):
            flag = name or flag
            yield f"{command} {flag}{value and ' VALUE'}"
            if letter.strip():
                yield f"{command} {letter} {flag}"
            yield from (f"{command} {flag} {choice}" for choice in re.findall(r"[\w-]+", choices))


class Command(Case):
    def both(self, words, *args, status=0, env=None, **more):
        """The two commands' output. Both must end with the status, and know every variable."""
        for tree in (OLD, NEW):
            more |= {"status": status, "env": env, "cwd": self.scratch, "timeout": 120}
            done = self.run_program(tree.gdactl, *shlex.split(words), *args, **more)
            self.assertNotRegex(done.stderr, r"GDA_\w+.* ignored")
            yield done.stdout.replace(str(tree.gdactl.resolve()), "gdactl")

    def check_same(self, old, new, loose=(), exact=True):
        self.assertTrue(old)
        self.assertEqual(list(differences(old, new, loose, exact)), [])

    def check_json(self, words, *args, **more):
        with self.subTest(words=words, args=args):
            old, new = map(json.loads, self.both(words, *args, "--format=json", **more))
            self.check_same(old, new, MEASURED if words.startswith("bench") else SENTENCES)

    def check_status(self, status, words, *args, **more):
        with self.subTest(words=words, args=args, **more):
            list(self.both(words, *args, status=status, **more))

    def test_commands_flags_and_choices(self):
        old = set(command_line(OLD))
        samples = {"topology show", "bench -b, --minbytes", "bench --op VALUE", "bench --op avg"}
        self.assertLessEqual(samples, old)
        self.assertEqual(old - set(command_line(NEW)), set())

    def test_the_frame(self):
        for words in ("--version", "completion bash"):
            self.check_status(0, words)
        for words in ("", "nothing", "bench", "bench put --nothing", "validate nothing.yaml"):
            self.check_status(2, words)
        self.check_status(2, "shell", input="cd /\n--version\nnothing\n")

    def test_benchmarks(self):
        operations = [line.split()[1] for line in command_line(OLD) if line.startswith("bench  ")]
        self.assertIn("all_reduce", operations)
        for operation in operations:
            self.check_json(f"bench {operation} -b 1K -e 4K -f 4 -n 1")
        self.check_json("bench reduce -b 96 -e 192 -i 96 -n 2 -w 0 -c 2 -d half -o avg -r 1 -g 3")
        self.check_json("bench all_gather -e 1K -a 3 -G 2 -V 1 -T 1m --buffers ordinary")
        self.check_json("bench put -e 8 -n 1 -c 0 --timing device --path tcp")
        self.check_json("bench pairs -s 4K -n 1 -g 3 --channels 2 --path tcp -T 1m")
        self.check_json("bench pairs -s 4K -n 1 --min-bandwidth 1000000", status=1)
        self.check_status(1, "bench pairs --rails")

    def test_the_benchmarks_table_and_files(self):
        def columns(table):
            rows = [line for line in table.splitlines() if not line.startswith("#")]
            headings = re.findall(r"(?m)^# +(?:size|\(B\)) .*", table)
            return headings, [(row.split()[0], len(row.split())) for row in rows]

        for operation in ("all_reduce", "put"):
            words = f"bench {operation} -e 1K -n 1 -J {operation}.json --plot {operation}.svg"
            self.check_same(*map(columns, self.both(words)))
            files = (self.scratch / f"{operation}{number}.json" for number in ("", ".1"))
            self.check_same(*(json.loads(file.read_text()) for file in files), MEASURED)
            self.assertIn("<svg", (self.scratch / f"{operation}.1.svg").read_text())

    def test_settings_as_flags_variables_and_keys(self):
        bench = "bench all_reduce -e 1K -n 1"
        flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
        self.check_json(bench, *flags, env=NIC_MODEL)
        variables = {variable(name): value for name, value in SETTINGS.items()}
        self.check_json(bench, env=NIC_MODEL | variables)
        job = self.job_file(ranks=2, command=["true"], dataplane=SETTINGS)
        self.check_json("run --dry-run", job, env=NIC_MODEL)
        for name in SETTINGS.keys() - {"nics", "interface", "gid"}:  # which take any text
            self.check_status(2, bench, env={variable(name): "-1"})

    def test_every_variable_is_known(self):
        names = re.findall(r"`(GDA_[A-Z_]+)`", (OLD.source / "docs/settings.md").read_text())
        self.assertIn("GDA_KEY_FILE", names)
        self.check_status(0, "--version", env=dict.fromkeys(names, "1"))
        self.assertIn("ignored", self.gdactl("--version", env={"GDA_NOTHING": "1"}).stderr)

    def test_topology_files(self):
        manual = [path for path in self.manual_files(".yaml") if "topology-" in path.name]
        for path in TOPOLOGIES + manual:
            self.check_json("topology show --file", path)
            old, new = self.both("topology show --format yaml --file", path)
            self.check_same(yaml.safe_load(old), yaml.safe_load(new))
            # The release refuses the key for a GPU's links, which a file of its own must not gain.
            if path.suffix != ".yaml":
                new = re.sub(r", nvlink: \{.*?\}", "", new)
            for text in (old, new):
                (self.scratch / "written.yaml").write_text(text)
                self.check_json("topology show --file written.yaml")
        self.check_json("topology show --host node04 --nics '^mlx5_1' --explain -f", CLUSTER)

    def test_discovery_and_the_doctor(self):
        server = machine.server(self.scratch / "server")
        (self.scratch / "pins.yaml").write_text("pins: {0: mlx5_2}")
        saved, _ = self.both("topology show --sysroot server --format yaml")
        (self.scratch / "saved.yaml").write_text(saved)
        self.check_json("topology show --sysroot server --live --file pins.yaml")
        self.check_json("topology show --sysroot server", env={"GDA_TOPOLOGY": "pins.yaml"})
        self.check_json("topology diff --sysroot server saved.yaml")
        (self.scratch / "lost.yaml").write_text("pins: {7: mlx5_2}")
        for words in ("show", "diff saved.yaml"):
            lost = {"GDA_TOPOLOGY": "lost.yaml"}
            self.check_status(2, f"topology {words} --sysroot server", env=lost)
        self.check_json("doctor --sysroot server --nics 'mlx5_1*'")
        (self.scratch / "lost.yaml").write_text("pins: {'0000:fe:00.0': mlx5_2}")
        lost = {"GDA_TOPOLOGY": "lost.yaml"}
        self.check_status(2, "topology show --sysroot server --file lost.yaml")
        self.check_status(2, "topology show --sysroot server", env=lost)
        self.check_status(2, "topology diff --sysroot server saved.yaml", env=lost)
        server.set_port("mlx5_2", state="1: DOWN")
        self.check_json("topology diff --sysroot server saved.yaml", status=1)
        self.check_json("doctor --sysroot server", status=1)

        job = self.job_file(ranks=1, command=["true"])
        env = {"HWLOC_FSROOT": str(self.scratch / "server")}
        self.check_json("topology show --job", job, env=env)
        self.check_json("doctor --job", job, env=env, status=1)

    def test_job_files(self):
        """These name made-up hosts, so they are only read."""
        files = [*OLD.source.glob("contrib/examples/*.yaml"), *self.manual_files(".yaml")]
        self.check_json("validate", *files, *TOPOLOGIES)
        self.check_json("validate", self.job_file(ranks=0), status=2)
        for launcher in ("ssh", "slurm", "mpi"):
            job = self.job_file(
                **{"version": 1, "templates": [], "name": "all", "ranks": 3, "ranks_per_host": 2},
                **{"hosts": "node0[3-4]", "launcher": launcher, "launcher_args": ["-v"]},
                **{"address": "127.0.0.1:4000", "topology": CLUSTER, "shrink": True},
                **{"env": {"A": 1}, "command": ["true"]},
            )
            self.check_json("run --dry-run", job)

    def test_what_a_job_gives_its_ranks(self):
        def variables(text):
            return dict(re.findall(r"(?m)^\[1\] ([A-Z_]+)=(.*)", text))

        old, new = map(variables, self.both("run", self.job_file(ranks=2, command=["env"])))
        self.check_same(old, new, exact=False)
        counts = [name for name in old if name.endswith(("RANK", "SIZE"))]
        self.check_same({name: old[name] for name in counts}, new)
        self.check_status(1, "run", self.job_file(ranks=2, command=["false"]))
        job = self.job_file(ranks=2, bench={"operation": "put", "maxbytes": 8, "format": "json"})
        self.check_same(*map(json.loads, self.both("run", job)), MEASURED)

    def status_of_a_job(self, tree):
        """Its JSON, and the names and labels of its metrics."""
        name = f"compat-{uuid.uuid4().hex}"
        job = self.job_file(name=name, ranks=2, command=["sleep", "120"])
        launcher = subprocess.Popen([tree.gdactl, "run", job], env=ENV, stderr=subprocess.DEVNULL)
        self.addCleanup(launcher.wait)
        self.addCleanup(launcher.kill)
        status = [tree.gdactl, "status", name, "--format"]

        def started():
            text = subprocess.run([*status, "json"], capture_output=True, check=False).stdout
            return text and all(r["pid"] for r in json.loads(text)["jobs"][0]["ranks"]) and text

        document = json.loads(wait_for(started, "the ranks to start"))
        samples = re.findall(r"(?m)^(\w+)\{(.*)\}", output(*status, "prometheus"))
        metrics = {name: dict(re.findall(r'(\w+)="(.*?)"', labels)) for name, labels in samples}
        # The other build's question could be taken for any message, such as the one that stops.
        other = self.run_program((NEW if tree is OLD else OLD).gdactl, "status", name, status=1)
        self.assertIn("this process speaks another", other.stderr)
        output(tree.gdactl, "stop", name)
        return document | {"metrics": metrics}

    def test_status_and_stop(self):
        self.check_same(self.status_of_a_job(OLD), self.status_of_a_job(NEW), exact=False)

    def test_the_schemas_take_what_they_took(self):
        """Editors and scripts check files against the installed ones."""

        def check(name, document):
            schema = json.loads((NEW.source / f"schemas/{name}.schema.json").read_text())
            jsonschema.validate(document, schema)

        check("topology", json.loads(json.dumps(yaml.safe_load(CLUSTER.read_text()))))
        for path in OLD.source.glob("contrib/examples/*.yaml"):
            check("job", yaml.safe_load(path.read_text()))
        for operation in ("all_reduce", "put"):
            old, _ = self.both(f"bench {operation} -e 1K -n 1 --format json")
            check("result", json.loads(old))


unittest.main(argv=sys.argv[:1] + sys.argv[4:])
