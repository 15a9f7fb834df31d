"""Times the collectives beside Open MPI's, on hosts made of namespaces with links of 400 Mb/s.

usage: PYTHONPATH=tests/support measure_links.py GDACTL JOB_ON_LINKS HOSTS BYTES CALLS
"""

import subprocess
import sys

from case import ENV
from cluster import isolate, need, sh

PROGRAM, RANKS, BYTES, CALLS = sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), sys.argv[5]
HOSTS = [f"n{i}" for i in range(RANKS)]
RATE = 50e6
# The times that the buffer must cross the busiest link.
CROSSINGS = {"all_reduce": 2 * (RANKS - 1) / RANKS, "broadcast": 1, "reduce": 1}

need("mpirun", "tc")
folder = isolate(HOSTS)
limit = f"root tbf rate {8 * RATE:.0f} burst 128k latency 100ms"
for host in HOSTS:
    sh(f"tc qdisc add dev to-{host} {limit}; tc -n {host} qdisc add dev eth0 {limit}")
agent = folder / "agent"
agent.write_text("""#!/bin/sh
host=$1; shift
exec nsenter --net=/run/netns/$host unshare --uts sh -c "hostname $host; $*"
""")
agent.chmod(0o755)
settings = {
    "plm_rsh_agent": agent,
    "plm_rsh_no_tree_spawn": 1,
    "pml": "ob1",
    "btl": "tcp,self",
    "rtc": "^hwloc",
    "mpi_yield_when_idle": 1,
}
command = ["mpirun", "--bind-to", "none", "--host", ",".join(HOSTS), PROGRAM, str(BYTES), CALLS]
env = ENV | {f"OMPI_MCA_{name}": str(value) for name, value in settings.items()}
output = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

print("For gdactl and then Open MPI: ms, share of the link, packets from a rank (most, mean)")
for name, *numbers in map(str.split, output.splitlines()):
    least = CROSSINGS.get(name, (RANKS - 1) / RANKS) * BYTES / RATE
    print(f"{name:15}", end="")
    for seconds, most, mean in (map(float, numbers[:3]), map(float, numbers[3:])):
        print(f"{1e3 * seconds:10.2f} {least / seconds:6.1%} {most:7.1f} {mean:7.1f}", end="")
    print()
