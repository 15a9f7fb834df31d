"""Hosts with awkward addresses, and links that are cut, with no launcher."""

import time

from case import main
from cluster import isolate, need, sh
from scripts import Scripted

need("nsenter")
isolate(["n1", "n2"])
KEY = {"GDA_KEY": "0123456789abcdef-not-a-secret"}


def cable(one, other, name):
    sh(f"""ip link add {name} netns {one} type veth peer name {name} netns {other}
        ip -n {one} link set {name} up; ip -n {other} link set {name} up""")


class Network(Scripted):
    def on(self, host, **env):
        return self.rank(["nsenter", f"--net=/run/netns/{host}"], **{"GDA_INTERFACE": ""} | env)

    def new_hosts(self, *hosts):
        for host in hosts:
            sh(f"ip netns add {host}; ip -n {host} link set lo up")


class Independent(Network):
    def test_the_id_passes_over_a_container_bridge(self):
        self.new_hosts("d1", "d2")
        for host in ("d1", "d2"):
            sh(f"""ip -n {host} link add docker0 up type veth peer name veth0
                ip -n {host} link set veth0 up; ip -n {host} addr add 172.17.0.1/16 dev docker0""")
        cable("d1", "d2", "bond0")
        sh("ip -n d1 addr add 10.78.0.1/24 dev bond0; ip -n d2 addr add 10.78.0.2/24 dev bond0")
        time.sleep(1.1)  # until the kernel calls the links running
        self.all(self.join([self.on("d1"), self.on("d2")]), "reduce 0 1")

    def test_hosts_whose_only_addresses_are_on_loopback(self):
        self.new_hosts("r1", "r2")
        cable("r1", "r2", "up0")
        for own, other in ((1, 2), (2, 1)):
            sh(f"""ip -n r{own} addr add 10.79.0.{own}/32 dev lo
                ip -n r{own} route add 10.79.0.{other} dev up0 src 10.79.0.{own}""")
        self.all(self.join([self.on("r1"), self.on("r2")]), "reduce 0 1")

    def test_an_id_that_cannot_be_reached_is_named(self):
        self.new_hosts("alone")
        answer = self.on("alone", GDA_TIMEOUT="0.2s").ask(f"join 0 1 2 {self.on('n1').make_id()}")
        self.assertRegex(answer, r"^error .*cannot connect to 10\.77\.0\.1:\d+")

    def test_a_host_that_is_cut_off_has_gone_with_its_service(self):
        ranks = self.join([self.on(host, GDA_LIVENESS="1s") for host in ("n2", "n1", "n1")])
        self.all(ranks, "reduce 0 1")
        self.addCleanup(sh, "ip -n n1 neigh flush all; ip -n n2 neigh flush all")
        self.addCleanup(sh, "ip link set to-n2 master switch")
        sh("ip link set to-n2 nomaster")
        for rank in ranks:
            rank.tell("reduce 0 1")
        self.assertRegex(ranks[0].answer(), r"^error .*rank [12] \(.* cannot be reached")
        for rank in ranks[1:]:
            self.assertRegex(rank.answer(), r"^error .*rank 0 \(.* cannot be reached")
        self.all(ranks[1:], "exclude 0 1 1 0")
        self.all(ranks[1:], "reduce 1 1")


class Together(Network):
    independent = False

    def test_no_waiting_rank_is_blamed_for_a_cut_link(self):
        cable("n1", "n2", "data")
        sh("ip -n n1 addr add 10.80.0.1/24 dev data; ip -n n2 addr add 10.80.0.2/24 dev data")
        env = KEY | {"GDA_INTERFACE": "data", "GDA_TIMEOUT": "2s", "GDA_LIVENESS": "3s"}
        ranks = self.join([self.on(host, **env) for host in ("n1", "n2")], where="10.77.0.1:29400")
        self.all(ranks, "reduce 0 1")
        # Rank 1's data gets through and rank 0's does not, so rank 0 gets a call ahead.
        sh("ip -n n1 neigh replace 10.80.0.2 lladdr 02:00:00:00:00:99 dev data")
        for rank in ranks:
            rank.tell(*["reduce 0 1"] * 3)
        for rank in ranks:
            last = [rank.answer() for _ in range(3)][-1]
            self.assertIn("gave up waiting", last)
            self.assertNotIn("never entered", last)


main()
