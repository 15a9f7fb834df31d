#!/usr/bin/env python3
"""Measures what the trace adds to the shortest all-reduce of two ranks.

usage: trace_cost.py GDACTL [OTHER_GDACTL]

The other build, such as a release, runs untraced. The runs take turns, so that drift hits all
alike. GDA_MEMORY chooses the memory. Ranks that share a GPU need MPS.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 5
SIZE = ["-g", "2", "-b", "8", "-e", "8", "-w", "100", "-c", "0"]
WAYS = {"eager": ["-n", "10000"], "graph": ["-n", "200", "-G", "50"]}


def bench(command: list[str]) -> tuple[float, str]:
    """The microseconds of a call, and the memory."""
    done = subprocess.run(
        [*command, *SIZE, "--format", "json"], stdout=subprocess.PIPE, text=True, check=True
    )
    document = json.loads(done.stdout)
    return document["results"][0]["out_of_place"]["time"], document["config"]["memory"]


def measure(way: str, builds: list[str], trace: Path) -> str:
    commands = {
        "off": [builds[0], "bench", "all_reduce"],
        "on": [builds[0], "bench", "all_reduce", "--trace", str(trace)],
    }
    if builds[1:]:
        commands["other"] = [builds[1], "bench", "all_reduce"]
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(ROUNDS):
        for name, command in commands.items():
            time, memory = bench(command + WAYS[way])
            times[name].append(time)
    median = {name: statistics.median(each) for name, each in times.items()}
    for name, each in times.items():
        print(f"{memory} {way} {name}: {median[name]:.3f} us ({min(each):.3f} to {max(each):.3f})")
    calls = sum(event["ph"] == "X" for event in json.loads(trace.read_text())["traceEvents"])
    print(f"  the trace adds {median['on'] - median['off']:.3f} us, and holds {calls} calls")
    if "other" in median:
        print(f"  off is {median['off'] / median['other'] - 1:+.1%} against the other build")
    return memory


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        if measure("eager", sys.argv[1:], trace) != "host":
            measure("graph", sys.argv[1:], trace)


if __name__ == "__main__":
    main()
