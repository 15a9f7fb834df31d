"""Discovery on a made-up Grace server whose NICs are the model's. Only a running machine's NICs are
asked about themselves, so its tree is mounted as /sys."""

import json
import os
import subprocess
import sys

from case import main
from harness import Case, nearest, uses
from machine import BRIDGE, CONNECTX, GPU, Machine

UNSHARE = ["unshare", "--map-root-user", "--mount"]


class DataDirect(Case):
    def discover(self, data_direct):
        machine = Machine(self.fresh())
        for index, domain in enumerate(["0009", "ffff"]):
            port = machine.device(f"{domain}:00:00.0", BRIDGE, 0)
            machine.device(f"{domain}:06:00.0", GPU, 0, port)
            machine.rdma(machine.device(f"000{index}:03:00.0", CONNECTX, 0), f"mlx5_{index}")
        script = 'mount --bind "$0" /sys && exec "$1" topology show --format json'
        command = [*UNSHARE, "sh", "-c", script, machine.root / "sys", GDACTL]
        variables = {**os.environ, "HWLOC_FSROOT": "/", "NIC_MODEL_DATA_DIRECT": data_direct}
        (host,) = json.loads(subprocess.check_output(command, env=variables, timeout=60))["hosts"]
        return uses(host), nearest(host)

    def test_a_nic_is_as_near_as_its_second_function(self):
        self.assertEqual(self.discover("no"), ([["mlx5_0"], ["mlx5_1"]], ["NODE"] * 2))
        self.assertEqual(self.discover("yes,elsewhere"), ([["mlx5_1"], ["mlx5_0"]], ["PXB"] * 2))


if __name__ == "__main__":
    GDACTL = sys.argv[1]
    if subprocess.run([*UNSHARE, "mount", "--bind", "/proc", "/sys"], check=False).returncode:
        print("skipped: it needs the right to make namespaces")
        sys.exit(77)
    main()
