"""Compiles device code, and lists the instructions that order memory with where each came from."""

import re
import subprocess
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Instruction:
    text: str
    # load, store, release and acquire, at system scope. "narrow" stands for any other scope.
    events: list[str]
    stack: str = ""  # the inlined calls that lead here, as outer/inner/
    label: str = ""
    jumps_to: str = ""
    falls_through: bool = True


@dataclass
class Function:
    name: str
    code: list[Instruction] = field(default_factory=list)

    def after(self, start: int, avoiding: Collection[int] = ()) -> set[int]:
        """The instructions that can run after `start`, with none of `avoiding` between."""
        labels = {each.label: place for place, each in enumerate(self.code) if each.label}
        seen: set[int] = set()
        open_ = [start]
        while open_:
            place = open_.pop()
            each = self.code[place]
            following = {labels[each.jumps_to]} if each.jumps_to else set()
            if each.falls_through and place + 1 < len(self.code):
                following.add(place + 1)
            open_ += following.difference(seen, avoiding)
            seen |= following
        return seen


def run(*command: object, stdin: str = "") -> str:
    words = list(map(str, command))
    return subprocess.run(words, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


def includes(root: Path) -> list[str]:
    return [f"-I{root}", f"-I{root}/devkernels/include"]


def demangle(symbol: str) -> str:
    """A C++ symbol's function. Each name follows its length, and nvcc adds a namespace."""
    rest = re.sub(r"^_ZN?L?", "", symbol)
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        name, rest = rest[length.end() : end], rest[end:]
        if not name.startswith("_INTERNAL"):
            return name
    return symbol


def ptx_events(opcode: str) -> list[str]:
    kind, *qualifiers = opcode.split(".")
    access = {"ld": ["load"], "st": ["store"], "red": ["store"], "atom": ["store"]}.get(kind, [])
    ordered = {"relaxed", "acquire", "release", "acq_rel", "volatile"} & set(qualifiers)
    if kind not in ("fence", "membar", "red", "atom") and not (access and ordered):
        return []
    if "sys" not in qualifiers:
        return ["narrow"]
    releases = ["release"] if ordered & {"release", "acq_rel"} else []
    acquires = ["acquire"] if ordered & {"acquire", "acq_rel"} else []
    return releases + access + acquires


def cuda(nvcc: str, root: Path, source: Path, scratch: Path) -> list[Function]:
    out = scratch / "kernels.ptx"
    flags = ["-x", "cu", "-std=c++17", "-O3", "-arch=sm_90", "-ptx", "-lineinfo"]
    run(nvcc, *flags, *includes(root), source, "-o", out)
    return read_ptx(out)


def built_cuda(_nvcc: str, folder: Path, _scratch: Path) -> list[Function]:
    return read_ptx(folder / "kernels.ptx")


def read_ptx(file: Path) -> list[Function]:
    text = file.read_text()
    names = {
        label: demangle(bytes(map(int, re.findall(r"\d+", data.replace(".b8", ""))))[:-1].decode())
        for label, data in re.findall(r"(\$L__info_string\d+):\n((?:\.b8 .*\n)+)", text)
    }
    functions = []
    for symbol, body in re.findall(
        r"(?ms)\.(?:entry|func)\s+(?:\(.*?\) )?(\w+)[^;{]*^\{(.*?)^\}$", text
    ):
        function, stacks, stack = Function(demangle(symbol)), {"": ""}, ""
        for line in map(str.strip, re.sub(r"//.*", "", body).splitlines()):
            if loc := re.match(
                r"\.loc\s+([\d ]+)(?:, function_name (\S+), inlined_at (.*))?", line
            ):
                stack = stacks[loc[3]] + names[loc[2]] if loc[2] else function.name
                stack = stacks[loc[1]] = stack + "/"
            elif line.endswith(":"):
                function.code.append(Instruction(line, [], label=line[:-1]))
            elif found := re.match(r"(@\S+\s+)?([a-z][\w.]*)\s*([^;]*)", line):
                guard, opcode, operands = found.groups()
                jumps = opcode.startswith("bra")
                each = Instruction(line, ptx_events(opcode), stack)
                each.jumps_to = operands if jumps else ""
                each.falls_through = bool(guard) or not (jumps or opcode == "ret")
                function.code.append(each)
        functions.append(function)
    return functions


# On gfx90a only system scope writes the L2 cache back or invalidates it, and `glc` passes the L1.
AMD_EVENTS = {
    r"buffer_wbl2": "release",
    r"buffer_invl2": "acquire",
    r"(global|flat)_load.* glc": "load",
    r"(global|flat)_(store|atomic)": "store",
}


def hip(hipcc: str, root: Path, source: Path, scratch: Path) -> list[Function]:
    out = scratch / "kernels.hsaco"
    flags = ["-x", "hip", "-std=c++17", "-O3", "--offload-arch=gfx90a", "-gline-tables-only"]
    flags += ["--cuda-device-only", "--no-gpu-bundle-output", "-c"]
    run(hipcc, *flags, *includes(root), source, "-o", out)
    return read_code_object(llvm_tools(hipcc), out)


def built_hip(hipcc: str, folder: Path, scratch: Path) -> list[Function]:
    tools, bundle, out = llvm_tools(hipcc), scratch / "bundle", scratch / "kernels.hsaco"
    section = f"--dump-section=.hip_fatbin={bundle}"
    run(tools / "llvm-objcopy", section, folder / "kernels.hip.o", scratch / "copy.o")
    flags = ["--unbundle", "--type=o", "--targets=hipv4-amdgcn-amd-amdhsa--gfx90a"]
    run(tools / "clang-offload-bundler", *flags, f"--input={bundle}", f"--output={out}")
    return read_code_object(tools, out)


def llvm_tools(hipcc: str) -> Path:
    """Those of the LLVM that hipcc runs, which alone are sure to know its instructions."""
    resources = run(hipcc, "--offload-arch=gfx90a", "-print-resource-dir").strip()
    return Path(resources).parents[2] / "bin"


def read_code_object(tools: Path, out: Path) -> list[Function]:
    text = run(tools / "llvm-objdump", "-d", out)
    functions = []
    for symbol, body in re.findall(r"(?m)^\w+ <(\S+)>:\n((?:\t.*\n)+)", text):
        function = Function(demangle(symbol))
        for line, address in re.findall(r"\t(.*?)\s*// (\w+):", body):
            events = [event for pattern, event in AMD_EVENTS.items() if re.match(pattern, line)]
            each = Instruction(line, events, label=hex(int(address, 16)))
            if branch := re.match(r"s_c?branch\w* (\d+)", line):
                words = (int(branch[1]) + 0x8000) % 0x10000 - 0x8000
                each.jumps_to = hex(int(address, 16) + 4 + 4 * words)
            each.falls_through = not line.startswith(("s_branch", "s_endpgm", "s_setpc"))
            function.code.append(each)
        functions.append(function)

    wanted = [each for function in functions for each in function.code if each.events]
    addresses = "".join(each.label + "\n" for each in wanted)
    frames = run(tools / "llvm-symbolizer", "--no-demangle", f"--obj={out}", stdin=addresses)
    for each, lines in zip(wanted, frames.strip().split("\n\n"), strict=True):
        each.stack = "".join(demangle(name) + "/" for name in reversed(lines.splitlines()[::2]))
    return functions


def cpu_doorbell(cc: str, root: Path, source: Path) -> list[str]:
    """The stores and store fences of the doorbell's probe, on x86-64 or arm64."""
    text = run(cc, "-std=c11", "-O2", "-S", *includes(root), source, "-o", "-")
    body = text.partition("probe_doorbell:")[2].partition("ret")[0]
    found = re.findall(r"(?m)^\t(?:(sfence|dsb\s+st)|mov[lq]\t%\w+, \(%\w+\)|stlr\t.*)$", body)
    return ["fence" if fence else "store" for fence in found]
