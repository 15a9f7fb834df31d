"""Ranks on several hosts, each with a clock of its own, and with no launcher."""

import json
import subprocess

from case import GDACTL, main, skip
from cluster import isolate, need, sh
from jobs import SUBJECT, wait_for
from observed import Observed, calls_in

need("nsenter")
HOSTS = ["n1", "n2", "n3"]
isolate(HOSTS)
if subprocess.run(["unshare", "--time", "true"], check=False).returncode:
    skip("it takes time namespaces")


def on(host):
    return ["nsenter", f"--net=/run/netns/{host}"]


class Hosts(Observed):
    # Half of the quickest round trip to the service, on a machine that is busy with other tests.
    clock_error_us = 20000

    def start_ranks(self, hosts, *scenario, **variables):
        env = {"GDA_SIZE": str(len(hosts)), "GDA_ADDRESS": "n1:7000", "GDA_KEY": "k" * 16}
        env |= {"GDA_MEMORY": "host", "GDA_LIVENESS": "5s"} | variables
        ranks = []
        for rank, host in enumerate(hosts):
            apart = ["unshare", "--uts", "--time", f"--monotonic={1000 * HOSTS.index(host)}"]
            named = ["sh", "-c", f'hostname {host}; "$@"; exit $?', "sh"]
            command = [*on(host), *apart, *named, SUBJECT, *scenario]
            ranks.append(self.spawn(command, env | {"GDA_RANK": str(rank)}))
        return ranks

    def test_the_clocks_are_aligned(self):
        path = self.scratch / "trace.json"
        for rank in self.start_ranks(HOSTS, "mixed", "100", GDA_TRACE=str(path)):
            rank.finish(0)
        self.check_mixed(calls_in(path), 3, 100)

    def test_a_cut_link_is_located_from_any_host(self):
        for rank in self.start_ranks(["n1", "n2", "n2", "n3"], "steps", GDA_ADDRESS="n1:7001"):
            rank.until("^ready")
        cut = "neigh replace 10.77.0.{} lladdr 02:00:00:00:00:01 dev eth0"
        sh(f"ip -n n2 {cut.format(3)}; ip -n n3 {cut.format(2)}")
        self.addCleanup(sh, "ip -n n2 neigh flush all nud all; ip -n n3 neigh flush all nud all")

        def findings():
            command = [*on("n3"), GDACTL, "status", "observed-rank", "--format", "json"]
            (job,) = json.loads(self.run_program(*command).stdout)["jobs"]
            return [each for each in job["findings"] if " is cut: " in each["text"]]

        (finding,) = wait_for(findings, "a rank to miss its acknowledgements")
        self.assertEqual(finding["kind"], "cut_link")
        self.assertRegex(finding["text"], "between (n2 and n3|n3 and n2)")


main()
