"""Accepting a sick cluster of namespaces: n3 is dead, n1 and n4 cannot reach each other, and n5
sends to n2 at 70% of the other links' rate. Every link is limited to a rate that a busy machine
keeps up with, so that the rates and not the CPUs decide."""

import json
import os
import re
import signal
import xml.etree.ElementTree as ET

import jsonschema
import machine
from case import GDACTL, ROOT, main
from cluster import isolate, need, sh, start_sshd
from jobs import Case, marked, wait_for

need("sshd", "ssh", "ssh-keygen", "tc", "nsenter")
HOSTS = ["n1", "n2", "n3", "n4", "n5"]
ALIVE = [host for host in HOSTS if host != "n3"]
FOLDER = isolate(HOSTS)
SYSROOT = FOLDER / "root"
SYSROOT.mkdir()
SSH = start_sshd(
    FOLDER, ALIVE, lambda host: f"mkdir {FOLDER}/{host}; mount --bind {FOLDER}/{host} {SYSROOT}"
)
SCHEMA = json.loads((ROOT / "schemas/pairs.schema.json").read_text())
MBITS = 80
TRIAL = {"size": "128K", "iters": 1, "strict": True}


def shape(host):
    """Packets that leave for a dead link's other end vanish, with no error for the sender."""
    lines = ["qdisc add dev eth0 root handle 1: htb"]
    for number, peer in enumerate(HOSTS, 1):
        rate = MBITS * 0.7 if (host, peer) == ("n5", "n2") else MBITS
        lines += [
            f"class add dev eth0 parent 1: classid 1:{number} htb rate {rate}mbit quantum 1500",
            f"filter add dev eth0 parent 1: u32 match ip dst 10.77.0.{number} flowid 1:{number}",
        ]
        if {host, peer} == {"n1", "n4"}:
            sh(f"ip -n {host} neigh replace 10.77.0.{number} lladdr 02:00:00:00:00:01 dev eth0")
    script = "\n".join(lines)
    sh(f"ip -n {host} link set eth0 gso_max_segs 4; echo '{script}' | tc -n {host} -batch -")


for each in ALIVE:
    shape(each)
sh("ip link set to-n3 nomaster")


def findings(table):
    return table[table.index(" links are slow.") :].splitlines()[1:]


class Sick(Case):
    def over(self, hosts):
        return ["--hosts", hosts, "--launcher-args", " ".join(SSH), "--memory", "host"]

    def test_pairs_names_all_three_and_nothing_else(self):
        saved, image = self.scratch / "run.json", self.scratch / "run.svg"
        bench = {"operation": "pairs", "output_file": str(saved), "plot": str(image)} | TRIAL
        done = self.launch(5, bench=bench, hosts=HOSTS, launcher_args=SSH, status=1)
        print(done.stdout)
        lines = [line for line in findings(done.stdout) if " written to " not in line]
        self.assertEqual(len(lines), 3, done.stdout)
        self.assertRegex(lines[0], "^Dead host: n3: .")
        self.assertRegex(lines[1], r"^Dead link: between rank 0 \(on n1\) and rank 3 \(on n4\): .")
        self.assertNotRegex(lines[1], "rank 1")
        self.assertRegex(lines[2], r"^Slow link: rank 4 \(on n5\) to rank 1 \(on n2\), ")
        self.assertIn("dead ranks: 1; pairs with a dead link: 1; slow links: 1\n", done.stderr)

        result = json.loads(saved.read_text())
        jsonschema.validate(result, SCHEMA)
        self.assertFalse(result["passed"])
        self.assertEqual([rank["host"] for rank in result["ranks"]], HOSTS)
        self.assertEqual([host["host"] for host in result["dead_hosts"]], ["n3"])
        self.assertEqual([link["ranks"] for link in result["dead_links"]], [[0, 3]])
        self.assertEqual([link["slow"] for link in result["links"]], [False] * 8 + [True, False])
        cells = [title.text for title in ET.parse(image).findall(".//{*}title")]
        self.assertEqual((len(cells), sum("dead" in cell for cell in cells)), (20, 10))
        self.assertEqual([cell[:6] for cell in cells if "slow" in cell], ["4 to 1"])

    def test_rank_0_dies_during_the_run(self):
        """It opens its file once every rank is in, and the dead link then holds it up."""
        saved = self.scratch / "run.json"
        words = ["bench", "pairs", "-s", "32K", "-n", "1", "-J", saved, *self.over("n1,n2,n4")]
        job = self.spawn([GDACTL, *words])
        wait_for(saved.exists, "rank 0 to begin")
        (pid,) = marked("GDA_RANK=0")  # the test has process ids of its own
        os.kill(pid, signal.SIGKILL)
        output = job.finish(1)
        self.assertIn("Dead host: n1: it died or was cut off during the run\n", output)
        links = json.loads((self.scratch / "run.1.json").read_text())["links"]
        self.assertEqual([(link["from"], link["to"]) for link in links], [(1, 2), (2, 1)])

    def test_a_collective_on_hosts(self):
        words = ["bench", "all_reduce", "-e", "1K", "-n", 1, "-g", 1, *self.over("n1:2,n2:1")]
        result = json.loads(self.gdactl(*words, "--format", "json").stdout)
        hosts = [device["hostname"] for device in result["config"]["devices"]]
        self.assertEqual((hosts, result["out_of_bounds"]["okay"]), (["n1", "n1", "n2"], True))

    def test_doctor_names_the_dead_host_and_the_one_that_lacks_a_gpu(self):
        for host in ("n1", "n2"):
            machine.server(FOLDER / host).put("proc/sys/kernel/hostname", host)
        shown = self.gdactl("topology", "show", "--sysroot", FOLDER / "n1", "--format", "json")
        bus = json.loads(shown.stdout)["hosts"][0]["gpus"][3]["bus_id"]
        file = self.gdactl("topology", "show", "--sysroot", FOLDER / "n1", "--format", "yaml")
        (self.scratch / "hosts.yaml").write_text(file.stdout)
        sh(f"find {FOLDER}/n2 -depth -name {bus} -exec rm -r {{}} +")
        job = self.job(3, ["false"], hosts=HOSTS[:3], launcher_args=SSH, topology="hosts.yaml")
        table = self.gdactl("doctor", "--job", job, "--sysroot", SYSROOT, status=1).stdout
        self.assertRegex(table, r"(?m)^no answer +FINDING +n3: .")
        self.assertRegex(table, rf"(?m)^gpus +FINDING +DIFFERS on n2: .*{re.escape(bus)}")
        self.assertRegex(table, r"(?m)^gpus +fine +1 of 2 hosts")


main()
