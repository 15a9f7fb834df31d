"""Holds a build to abi.txt: its symbols, struct layouts and enum values. Additions pass.

usage: abi.py BUILD [--update]
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

LIST = Path(__file__).resolve().with_name("abi.txt")
HEADERS = sorted(LIST.parents[2].glob("*/include/gdactl/*.h"))


def output(*command, **more):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **more).stdout


def symbols(build):
    for name in ("dataplane", "ctrl"):
        table = output("nm", "-DP", "--defined-only", build / f"lib/libgdactl-{name}.so")
        for symbol, version in re.findall(r"^(gda_\w+)@@?(GDACTL_[\d.]+) ", table, re.M):
            yield f"symbol {name} {symbol} {version}"


def debug_entries():
    """Each type, member and enumerator of the headers, as the compiler lays it out."""
    with tempfile.NamedTemporaryFile() as target:
        output(
            *("cc", "-g", "-fno-eliminate-unused-debug-types", "-xc", "-c", "-", "-o", target.name),
            *(f"-I{header.parents[1]}" for header in HEADERS),
            input="".join(
                f"#include <gdactl/{name}.h>\n"
                for name in ("agent", "ctrl", "device", "experts", "norm")
            ),
        )
        dump = output("readelf", "--debug-dump=info", target.name)
    for entry in dump.split("(DW_TAG_")[1:]:
        yield entry.split(")")[0], dict(re.findall(r"DW_AT_(\w+)\s*:.* (\S+)$", entry, re.M))


def layouts():
    # What only the inner headers name is private.
    text = "".join(header.read_text() for header in HEADERS)
    public = set(re.findall(r"\b(?:gda|GDA)_\w+", text))
    struct = None
    for tag, entry in debug_entries():
        name = entry.get("name")
        if tag != "member":
            struct = name if tag == "structure_type" and name in public else None
        if tag == "enumerator" and name in public:
            yield f"value {name} {int(entry['const_value'], 0)}"
        elif struct and tag == "member":
            yield f"offset {struct}.{name} {entry['data_member_location']}"
        elif struct and "byte_size" in entry:
            yield f"size {struct} {entry['byte_size']}"


def main():
    found = {*symbols(Path(sys.argv[1])), *layouts()}
    if sys.argv[2:] == ["--update"]:
        LIST.write_text("".join(f"{line}\n" for line in sorted(found)))
        return
    promised = set(LIST.read_text().splitlines())
    assert {"symbol", "size", "offset", "value"} == {line.split()[0] for line in promised}
    for line in sorted(found - promised):
        print("new:", line)
    for line in sorted(promised - found):
        print("BROKEN:", line)
    if promised - found:
        sys.exit(
            "Programs that are already built would break. If that is meant, raise the major version"
            " (or GDA_LAYOUT, for the device's handles), and run:\n"
            f"    cmake --build {sys.argv[1]} --target update-abi"
        )


if __name__ == "__main__":
    main()
