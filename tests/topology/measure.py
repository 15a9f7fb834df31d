"""Prints the CPU time and memory that large and hostile files take. Usage: measure.py GDACTL"""

import os
import statistics
import subprocess
import sys
import tempfile


def tree():
    """One host of 8 GPUs and 8 NICs, each pair under a switch of its own."""
    link = "link_speed: 32, link_width: 16"
    text = "  numa:\n"
    for n in range(8):
        if n % 4 == 0:
            text += f"  - id: {n // 4}\n    cpus: {n * 14}-{n * 14 + 55}\n    bridges:\n"
        text += (
            f"    - switches:\n      - bus_id: '0000:{n}1:00.0'\n"
            f"        gpus: [{{bus_id: '0000:{n}3:00.0', {link}}}]\n"
            f"        nics: [{{name: mlx5_{n}, bus_id: '0000:{n}4:00.0', rate: 400, {link}}}]\n"
        )
    return text


def cluster(count, body, head=""):
    yield head + "hosts:\n"
    yield from (f"- name: node{n}\n{body}" for n in range(count))


TEMPLATE = f"templates: &t\n{tree()}"
PINS = "  pins:\n" + "".join(f"    '0000:{n}3:00.0': mlx5_{n}\n" for n in range(8))
CASES = {
    "10,000 hosts as one range": [f"{TEMPLATE}<<: *t\nname: node[1-10000]\n"],
    "10,000 hosts, each with its pins": cluster(10000, PINS),
    "10,000 hosts, each merging a tree": cluster(10000, "  <<: *t\n", TEMPLATE),
    "2,500 trees written out": cluster(2500, tree()),
    "5,000 trees written out": cluster(5000, tree()),
    "10,000 trees written out": cluster(10000, tree()),
    "20,000 trees written out": cluster(20000, tree()),
    "aliases that double 40 times": [
        "templates:\n- &a0 [x, x]\n",
        *(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
    ],
    "a range of 10^12 hosts": ["name: n[1-1000000000000]"],
    "a list of 9 million items": ["templates: [", *["x," * 1000] * 9000],
    "9 million values in short lists": ["templates: [", *["[" + "x," * 1000 + "],"] * 9000],
    "3.9 million long keys in 20 maps": (
        ("" if n % 195000 else f"m{n}:\n") + f" {n:029}: x\n" for n in range(3900000)
    ),
    "a scalar of 127 MiB": ["name: ", *["x" * 2**20] * 127],
    "a file of 129 MiB": ["#" * 2**20] * 129,
}


# The floor: libyaml's parser alone, building nothing.
LIBYAML = "import sys, yaml; yaml.cyaml.CParser(open(sys.argv[1], 'rb')).raw_parse()"


def run(*command):
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds = usage.ru_utime + usage.ru_stime
    return seconds, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status)


def measure(*command):
    seconds, memory, codes = zip(*(run(*command) for _ in range(3)), strict=True)
    return statistics.median(seconds), max(memory), codes[0]


for name, pieces in CASES.items():
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(pieces)
        file.flush()
        seconds, memory, code = measure(sys.argv[1], "validate", file.name)
        line = f"{name:36}{file.tell() / 1e6:7.1f} MB{seconds:7.2f} s{memory:6.0f} MiB  exit {code}"
        if "written out" in name:
            floor, _, code = measure("/usr/bin/python3", "-c", LIBYAML, file.name)
            line += "  libyaml needs python3-yaml" if code else f"  libyaml {floor:.2f} s"
        print(line)
