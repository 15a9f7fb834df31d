"""Runs docs/two-hosts.md on two hosts made of namespaces, each with a real sshd.

usage: test_two_hosts.py GDACTL BUILD
"""

import cluster
from blocks import BlockCase
from case import ROOT, main

HOSTS = ["node01", "node02"]
PAGE = ROOT / "docs/two-hosts.md"


class Walkthrough(BlockCase):
    def way_to(self, host):
        enter = ["nsenter", f"--net=/run/netns/{host}", "unshare", "--uts"]
        return [*enter, "sh", "-ec", f'hostname {host}; exec "$@"', "sh"]

    def test_walkthrough(self):
        prefix = HOME / "gdactl"
        found = self.install(prefix)
        # node02 does not see what was installed, so the page's copy has to work.
        hide = {"node02": f"mount -t tmpfs empty {prefix}"}
        cluster.start_sshd(HOME, HOSTS, lambda host: hide.get(host, ":"))
        cluster.sh(f"mount --bind {HOME}/ssh_config /etc/ssh/ssh_config")
        self.assertEqual(self.run_program("ssh", "node02", "echo ~").stdout, f"{HOME}\n")

        ran = self.run_page(PAGE, HOME, {name: found[name] for name in ("PATH", "HOME")})
        self.assertEqual(ran, PAGE.read_text().count("<!-- on: "))


if __name__ == "__main__":
    cluster.need("ssh", "sshd", "ssh-keygen", "nsenter")
    HOME = cluster.isolate(HOSTS)
    main()
