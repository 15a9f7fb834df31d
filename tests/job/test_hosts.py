"""Jobs on several hosts, through the real sshd and mpirun."""

import json
import os
import signal
import time

import machine
from case import main
from cluster import WITH_MPI, isolate, need, run_on_live_hosts, sh, start_sshd
from jobs import SUBJECT, Case, by_rank, subject

need("sshd", "ssh", "ssh-keygen", "tc", "nsenter", "mpirun", WITH_MPI)
HOSTS = ["n1", "n2", "n3"]
FOLDER = isolate(HOSTS)
ROOT = FOLDER / "root"
ROOT.mkdir()
# Each host has a made-up machine of its own at the same path.
SSH = start_sshd(
    FOLDER, HOSTS, lambda host: f"mkdir {FOLDER}/{host}; mount --bind {FOLDER}/{host} {ROOT}"
)
TWO = {"hosts": HOSTS[:2], "launcher": "ssh", "launcher_args": SSH}
THREE = TWO | {"hosts": HOSTS}
MPI = ["--mca", "plm_rsh_args", " ".join(SSH), "--mca", "plm_rsh_no_tree_spawn", "1"]
TWO_AND_TWO = {
    0: "0:self 1:mapped 2:tcp 3:tcp",
    1: "0:mapped 1:self 2:tcp 3:tcp",
    2: "0:tcp 1:tcp 2:self 3:mapped",
    3: "0:tcp 1:tcp 2:mapped 3:self",
}


class Ssh(Case):
    def test_mapped_inside_a_host_and_tcp_between(self):
        self.assertEqual(
            by_rank(self.launch(4, subject(steps=3), **TWO).stdout, "done"), TWO_AND_TWO
        )

    def test_arguments_and_variables(self):
        places = [
            (env["GROUP_RANK"], env["LOCAL_RANK"], env["LOCAL_WORLD_SIZE"], env["MASTER_ADDR"])
            for env in self.check_byte_for_byte(3, **TWO)
        ]
        self.assertEqual(
            places, [("0", "0", "2", "n1"), ("0", "1", "2", "n1"), ("1", "0", "1", "n1")]
        )

    def test_signals_leave_nothing_on_any_host(self):
        for how in (signal.SIGINT, signal.SIGKILL):
            self.check_ends_cleanly(4, how, **TWO)

    def test_a_host_that_refuses(self):
        keys = TWO | {"hosts": ["n1", "head"]}
        done = self.launch(2, ["touch", str(self.scratch / "ran")], status=1, **keys)
        self.check_cause(done.stderr, "cannot start on head")
        self.assertFalse((self.scratch / "ran").exists())

    def test_a_stopped_agent_leaves_nothing(self):
        self.check_stopped_agent(2, **TWO)

    def test_hosts_and_libraries_from_the_command_line(self):
        hosts = ["--hosts", "n2:2,n1", "--launcher-args", " ".join(SSH)]
        script = "echo $(hostname) $LD_LIBRARY_PATH"
        done = self.gdactl(
            "run", *hosts, "--", "sh", "-c", script, env={"LD_LIBRARY_PATH": "/a:/b"}
        )
        self.assertEqual(by_rank(done.stdout, ""), {0: "n2 /a:/b", 1: "n2 /a:/b", 2: "n1 /a:/b"})

    def test_dead_hosts_are_left_out(self):
        sh("ip neigh replace 10.77.0.99 lladdr 02:00:00:00:00:99 dev switch")
        config = self.scratch / "config"
        config.write_text(
            f"Include {SSH[1]}\nHost n3\nPermitLocalCommand yes\nLocalCommand exec sleep 15\n"
        )
        hosts = ["10.77.0.99", "n1", "head", "n3", "n2"]
        ranks, dead = run_on_live_hosts(self, 9, hosts=hosts, launcher_args=["-F", str(config)])
        self.assertEqual(ranks, {0: "n1 of 3", 1: "n1 of 3", 2: "n2 of 3"})
        self.assertEqual(
            dead,
            {
                "10.77.0.99": "2 ssh: connect to host 10.77.0.99 port 22: Connection timed out",
                "head": "2 ssh: connect to host head port 22: Connection refused",
                "n3": "2 did not report within 10 s",
            },
        )

    def cut_off(self, command, **keys):
        job = self.start(4, command, dataplane={"liveness": "2s"}, **TWO, **keys)
        job.pids(4)
        self.addCleanup(
            sh, "ip link set to-n2 master switch; ip neigh flush all; ip -n n2 neigh flush all"
        )
        sh("ip link set to-n2 nomaster")
        start = time.monotonic()
        print(f"cut off: told in {job.until(' error ', 2) - start:.2f} s")
        output = job.finish(0 if keys else 1)
        self.check_named(output, [0, 1], r"rank [23] \(.*on n2\).* cut off")
        self.nothing_is_left()
        return output

    def test_a_host_is_cut_off(self):
        self.check_cause(self.cut_off(subject(steps=0)), r"rank [23] \(.*on n2\).* cut off")

    def test_the_other_host_goes_on(self):
        output = self.cut_off(subject(steps=0, shrink=3), shrink=True)
        self.assertEqual(by_rank(output, "done"), {0: "0:self 1:mapped", 1: "0:mapped 1:self"})


class Others(Case):
    def test_the_mpi_launcher(self):
        keys = {"hosts": ["n2", "head"], "launcher": "mpi", "launcher_args": MPI}
        done = self.launch(4, ["sh", "-c", 'hostname; exec "$0"', SUBJECT], **keys)
        self.assertEqual(by_rank(done.stdout, "done"), TWO_AND_TWO)
        self.assertEqual(
            (by_rank(done.stdout, "n2"), by_rank(done.stdout, "head")),
            ({0: "", 1: ""}, {2: "", 3: ""}),
        )

    def test_the_mpi_launcher_goes_on_past_a_dead_host(self):
        keys = {"hosts": ["n1", "10.77.1.1", "n2"], "launcher": "mpi", "launcher_args": MPI}
        ranks, dead = run_on_live_hosts(self, 3, **keys)
        self.assertEqual((ranks, list(dead)), ({0: "n1 of 2", 1: "n2 of 2"}, ["10.77.1.1"]))

    def test_pmix_across_hosts(self):
        command = [
            "mpirun",
            *MPI,
            "--host",
            "n1:2,n2:2",
            "--bind-to",
            "none",
            "-x",
            "GDA_MEMORY=host",
        ]
        output = self.spawn([*command, *subject(joins=2)]).finish(0)
        for paths in TWO_AND_TWO.values():
            self.assertEqual(output.count(f"done {paths}\n"), 2, output)
        for order in ("mpi-first", "mpi-last"):
            output = self.spawn([*command, WITH_MPI, order]).finish(0)
            self.assertEqual(output.count("MPI and gdactl agree on 4 ranks"), 4, output)

    def test_torchruns_variables_need_a_key_between_hosts(self):
        def rank(number, **more):
            env = {
                "RANK": str(number),
                "LOCAL_RANK": "0",
                "WORLD_SIZE": "2",
                "LOCAL_WORLD_SIZE": "1",
            }
            env |= {"MASTER_ADDR": "n1", "MASTER_PORT": "29500", "GDA_MEMORY": "host"}
            return self.spawn(["nsenter", f"--net=/run/netns/{HOSTS[number]}", SUBJECT], env | more)

        self.assertIn("beyond loopback", rank(0).finish(1))
        key = os.urandom(16).hex()
        second, first = rank(1, GDA_KEY=key), rank(0, GDA_KEY=key)
        self.assertIn("done 0:self 1:tcp", first.finish(0))
        self.assertIn("done 0:tcp 1:self", second.finish(0))


class Acceptance(Case):
    def throttle(self, host, destination):
        """To 1 MB/s, which even a loaded machine is far above."""
        self.addCleanup(sh, f"tc -n {host} qdisc del dev eth0 root")
        sh(f"""ip -n {host} link set eth0 gso_max_segs 1
            tc -n {host} qdisc add dev eth0 root handle 1: htb
            tc -n {host} class add dev eth0 parent 1: classid 1:1 htb rate 8mbit quantum 1500
            tc -n {host} filter add dev eth0 parent 1: u32 match ip dst {destination} flowid 1:1""")

    def pairs(self, ranks, status, **bench):
        bench = {"operation": "pairs", "size": "16K", "iters": 1, "min-bandwidth": 0.003} | bench
        return self.launch(ranks, bench=bench, status=status, **THREE).stdout

    def slow_links(self, ranks, status, **bench):
        links = json.loads(self.pairs(ranks, status, format="json", **bench))["links"]
        return len(links), [
            (each["from"], each["to"]) for each in links if each["bandwidth"] < 0.003
        ]

    def test_slow_links_on_two_rails(self):
        self.throttle("n1", "10.77.0.3")
        self.assertEqual(self.slow_links(6, 1, rails=True), (12, [(0, 4), (1, 5)]))

    def test_a_slow_rank(self):
        self.throttle("n2", "10.77.0.0/24")
        self.assertIn("Slow rank: 1 (on n2), in sending", self.pairs(3, 1))

    def test_the_topology_of_hosts_beside_a_dead_one(self):
        root = machine.server(self.scratch / "server").root
        words = ["--hosts", "n1,head,n2", "--launcher-args", " ".join(SSH), "--sysroot", root]
        table = self.gdactl("topology", "show", *words, status=1).stdout
        self.assertRegex(table, "(?s)4 GPUs.*4 GPUs.*\nhead did not answer: .*refused\n$")
        done = self.gdactl("topology", "show", *words, "--format=json", status=1)
        self.assertEqual([each["host"] for each in json.loads(done.stdout)["dead_hosts"]], ["head"])
        done = self.gdactl("topology", "diff", *words, status=1)
        self.assertRegex(done.stdout, "^missing +head: host: did not answer: .*refused\n$")

    def test_the_host_that_differs(self):
        servers = {host: machine.server(FOLDER / host) for host in HOSTS}
        for host, server in servers.items():
            server.put("proc/sys/kernel/hostname", host)
        words = ["--job", self.job(6, ["false"], **THREE), "--sysroot", ROOT]
        self.assertIn("No host differs", self.gdactl("topology", "show", *words).stdout)

        servers["n1"].set_port("mlx5_10", state="1: DOWN")
        shown = json.loads(self.gdactl("topology", "show", *words, "--format", "json").stdout)
        self.assertEqual(
            [(host["name"], len(host["gpus"])) for host in shown["hosts"]], [(h, 4) for h in HOSTS]
        )
        self.assertEqual({each["host"] for each in shown["differences"]}, {"n1"})
        written = self.gdactl("topology", "show", *words, "--format", "yaml")
        self.assertRegex(written.stderr, "n1 differs from n2: NIC mlx5_10 .* down")
        self.assertIn("3 hosts", self.gdactl("validate", "-", input=written.stdout).stdout)

        table = self.gdactl("doctor", *words, status=1).stdout
        self.assertRegex(table, r"FINDING +DIFFERS on n1: .*mlx5_10")
        report = json.loads(self.gdactl("doctor", *words, "--format", "json", status=1).stdout)
        self.assertEqual([host["host"] for host in report["hosts"]], HOSTS)
        self.assertEqual({tuple(each["hosts"]) for each in report["differences"]}, {("n1",)})


main()
