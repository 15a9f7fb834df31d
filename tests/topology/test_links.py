"""NVLink, xGMI and rails, and GPUs that a file expects. Run as: FILE GDACTL PROBE NVML_FOLDER."""

import json
import re
import sys

from case import main
from harness import FILES, Case, uses
from machine import AMD_GPU, GPUS, NAMES, server, uuid


def peers(host, kind="nvlink"):
    return [{peer["index"]: peer["count"] for peer in gpu[kind]["peers"]} for gpu in host["gpus"]]


def ends(host):
    links = [gpu["nvlink"] for gpu in host["gpus"]]
    return [(each["switches"], each["others"], each["down"]) for each in links]


def nccl(*gpus):
    """Each GPU is a list of links, as the bus of the far end, the count and the class."""
    text = ""
    for index, links in enumerate(gpus):
        text += f'<pci busid="0000:0{index}:00.0" class="0x030200"><gpu dev="{index}">'
        for bus, count, kind in links:
            text += f'<nvlink target="0000:{bus:02}:00.0" count="{count}" tclass="{kind}"/>'
        text += "</gpu></pci>"
    return f'<system version="1"><cpu numaid="0">{text}</cpu></system>'


def switched(*counts):
    return nccl(*([(50, count - 5, "0x068000"), (51, 5, "0x068000")] for count in counts))


def smi(*counts):
    """The matrix of GPUs that have these numbers of links to switches."""
    lines = ["".join(f"\tGPU{n}" for n in range(len(counts))) + "\tCPU Affinity"]
    for row, own in enumerate(counts):
        cells = [" X " if n == row else f"NV{min(own, count)}" for n, count in enumerate(counts)]
        lines.append("\t".join([f"GPU{row}", *cells, "0-7"]))
    return "\n".join(lines).replace("NV0", "SYS") + "\n"


def hwloc(name, device, values):
    """Two GPUs and an NVSwitch."""
    gpus = "".join(
        f'<object type="PCIDev" pci_busid="0000:0{n}:00.0" pci_type="0302 [{device}]">'
        f'<object type="OSDev" gp_index="1{n}" name="nvml{n}" osdev_type="1"/></object>'
        for n in range(2)
    )
    return f"""<topology version="2.0"><object type="Machine" cpuset="0x1" nodeset="0x1">
        <info name="hwlocVersion" value="2.9.0"/>{gpus}
        <object type="PCIDev" gp_index="7" pci_busid="0000:50:00.0" pci_type="0680 [10de:1af1]"/>
        </object><distances2hetero nbobjs="3" name="{name}">
        <indexes>OSDev:11 OSDev:10</indexes><indexes>PCIDev:7 </indexes>
        <u64values>{" ".join(str(1000 * value) for value in values)}</u64values>
        </distances2hetero></topology>"""


class Links(Case):
    def diff(self, before, after, status):
        done = self.gdactl("topology", "diff", self.write(before), self.write(after), status=status)
        return re.sub(r" \(0000:.*?\)", "", done.stdout).splitlines()

    def check(self, name, *args, status=0, **more):
        done = self.gdactl("doctor", "--format=json", *args, status=status, **more)
        (check,) = (each for each in json.loads(done.stdout)["checks"] if each["id"] == name)
        return f"{check['status']}: {check['detail']}"

    def test_nccl(self):
        gpu, cpu = "0x030200", "0x068001"
        text = nccl([(1, 3, gpu), (9, 2, cpu)], [(0, 3, gpu), (8, 2, gpu)], [(2, 5, gpu)])
        host = self.read(text)
        self.assertEqual(peers(host), [{1: 3}, {0: 3}, {}])
        self.assertEqual(ends(host), [(0, 2, 0), (0, 2, 0), (0, 5, 0)])
        self.check_round_trip(self.write(text))
        host = self.read(text.replace("nvlink", "xgmi"))
        self.assertEqual(peers(host, "xgmi"), [{1: 3}, {0: 3}, {}])
        self.assertIsNone(self.read(re.sub("<gpu.*?</gpu>", "", text))["gpus"][0]["nvlink"])

    def test_hwloc(self):
        for unit in 25, 50:  # as versions of hwloc count a link
            values = [1000, 0, 10 * unit, 0, 1000, 12 * unit, 10 * unit, 12 * unit, 1000]
            text = hwloc("NVLinkBandwidth", "10de:20b0", values)
            self.assertEqual(ends(self.read(text)), [(12, 0, 0), (10, 0, 0)])
        self.assertEqual(len(self.diff(text, text.replace("NVLinkB", "OtherB"), 1)), 2)
        host = self.read(hwloc("XGMIBandwidth", "1002:740c", [1000, 100, 0, 100, 1000, 0, 0, 0, 0]))
        self.assertEqual(peers(host, "xgmi"), [{1: None}, {0: None}])
        short = self.write(hwloc("NVLinkBandwidth", "10de:20b0", values[1:]))
        self.assertIn("needs 9 numbers", self.show(short, status=2).stderr)

    def test_rocm_smi(self):
        host = self.host(FILES / "rocm-smi.txt")
        self.assertEqual(peers(host, "xgmi"), [{1: None}, {0: None, 2: None}, {1: None}, {}])
        self.assertEqual([gpu["numa"] for gpu in host["gpus"]], [0, 0, 0, 1])

    def test_views(self):
        file = self.write(switched(18, 16, 18))
        done = self.show(file)
        self.assertRegex(done.stdout, "GPU1 .* NV16 to switches")
        self.assertIn("GPU0  X     NV16  NV18  NV18 to switches\nGPU1  NV16  X  ", done.stdout)
        self.assertEqual(
            done.stderr, "gdactl: warning: GPU1 has 16 NVLink links up, where GPU0 has 18\n"
        )
        self.assertEqual(self.gdactl("validate", file).stderr, done.stderr)
        self.assertIn("NV16 to switches", self.show(file, "--format=tree").stdout)
        self.assertEqual(self.show(file, "--format=dot").stdout.count('label="NV1'), 3)
        self.assertRegex(self.show(self.write(smi(18, 16, 18))).stderr, "^.*GPU1 has fewer.*\n$")
        self.assertEqual(self.show(self.write(smi(18, 18, 18))).stderr, "")

    def test_diff_names_the_gpu_once_in_any_formats(self):
        for before in switched(18, 18, 18, 18), smi(18, 18, 18, 18):
            for form in switched, smi:
                self.assertEqual(self.diff(before, form(18, 18, 18, 18), 0), ["No differences."])
                (line,) = self.diff(before, form(18, 18, 18, 16), 1)
                self.assertRegex(line, "^slower +GPU3: .* (NVSwitches|GPU0-GPU2) .* 18 to 16$")
        self.assertEqual(
            self.diff(switched(18, 18), nccl([], []), 1),
            [f"missing  GPU{n}: its NVLink links to NVSwitches are gone" for n in (0, 1)],
        )
        self.assertRegex(self.diff(smi(0, 0), smi(4, 4), 0)[0], "^added +GPU0: .* GPU1 are new")
        self.assertIn("gone", self.diff(nccl([(0, 12, "0x030200")]), nccl([]), 1)[0])

    def test_unknown_links_are_not_missing_ones(self):
        for unknown in "gpus: [0, 1]", "$ nvidia-smi topo -mp\n" + smi(0, 0):
            done = self.gdactl("topology", "diff", self.write(smi(4, 4)), self.write(unknown))
            self.assertIn("not compared", done.stderr)

    def nvml(self, gpus):
        return {"LD_LIBRARY_PATH": sys.argv[3], "NVML_GPUS": gpus}

    def skip_beside_real_devices(self):
        host = self.host(env=self.nvml(""))
        if host["gpus"] or any(nic["rdma"] for nic in host["nics"]):
            self.skipTest("this machine has GPUs or RDMA NICs of its own")

    def test_nvml(self):
        self.skip_beside_real_devices()
        host = self.host(env=self.nvml("11c- 00c9 ssh- sssh"))
        self.assertEqual(peers(host), [{1: 2}, {0: 2}, {3: 3}, {2: 3}])
        self.assertEqual(ends(host), [(0, 1, 1), (0, 2, 0), (3, 0, 1), (4, 0, 0)])
        gpu = host["gpus"][1]
        self.assertEqual((gpu["bus_id"], gpu["pci_id"]), ("0abc:01:00.0", "10de:2330"))
        self.assertEqual((gpu["model"], gpu["uuid"][:12]), ("Stand-in", "GPU-00000001"))
        self.assertIn("GPU is lost", self.show(env=self.nvml("ss s!")).stderr)

    def test_the_doctor_on_nvlinks(self):
        self.skip_beside_real_devices()
        good = self.write(self.show("--format=yaml", env=self.nvml("sss- sss-")).stdout)
        for gpus, file, status, result in [
            ("ssss ssss", "", 0, "fine"),
            ("ssss ss-s", "", 1, "finding: GPU1 has 3 NVLink links up, where GPU0 has 4"),
            ("sss- sss-", "", 0, "unknown: GPUs have 3 NVLink links up and 1 down"),
            ("ssss sss!", "", 0, "unknown: NVML failed: GPU is lost"),
            ("sss- sss-", good, 0, "fine"),
            ("---- ----", good, 1, "finding: .*GPU0.* are gone; .*GPU1.* are gone"),
        ]:
            env = self.nvml(gpus) | {"GDA_TOPOLOGY": str(file)}
            self.assertRegex(self.check("gpu-links", status=status, env=env), f"^{result}")

    def test_xgmi(self):
        machine, nodes = server(self.fresh(), AMD_GPU), "sys/class/kfd/kfd/topology/nodes"

        def link(node, to, kind=11, weight=15, count=1):
            facts = f"type {kind}\nnode_to {to}\nweight {weight}\nmin_bandwidth 50000\n"
            machine.put(
                f"{nodes}/{node}/io_links/{to}/properties", f"{facts}max_bandwidth {50000 * count}"
            )

        machine.put(f"{nodes}/0/properties", "simd_count 0\nlocation_id 0")
        for n, bus in enumerate(GPUS):
            location = int(bus[5:7], 16) << 8
            machine.put(f"{nodes}/{n + 1}/properties", f"simd_count 4\nlocation_id {location}")
            link(n + 1, 0)
            link(n + 1, (n ^ 1) + 1, count=4)
            link(n + 1, (n ^ 2) + 1)
            link(n + 1, (n ^ 3) + 1, weight=30, count=0)
        where = ["--sysroot", machine.root]
        self.assertEqual(peers(self.host(*where), "xgmi"), [{n ^ 1: 4, n ^ 2: 1} for n in range(4)])
        saved = self.write(self.check_round_trip(*where))
        link(3, 4, count=2)
        link(4, 3, count=2)
        self.assertRegex(
            self.gdactl("topology", "diff", saved, *where, status=1).stdout,
            "^slower .* GPU2 .* xGMI links to GPU3 went from 4 to 2\n$",
        )
        link(3, 4, count=4)
        (machine.root / nodes / "4/properties").unlink()  # as in a container without GPU3
        self.assertEqual(self.show(*where).stderr, "")

    def test_rails_of_a_cluster(self):
        def host(name, *rails):
            nics = [{"name": f"mlx5_{n}", "rail": rail} for n, rail in enumerate(rails)]
            return {"name": name, "gpus": [0, 1], "nics": nics}

        good, swapped = host("n[1-3]", "a", "b"), host("n4", "b", "a")
        file = self.write(json.dumps({"hosts": [good, swapped]}))
        done = self.show(file)
        self.assertRegex(done.stdout, "mlx5_1 +b +GPU1")
        self.assertEqual(
            re.findall(r"warning: (.*)", done.stderr),
            [
                "n4: crossed rails: GPU0 uses mlx5_0 on rail b, where 3 of 4 hosts have it on a",
                "n4: crossed rails: GPU1 uses mlx5_1 on rail a, where 3 of 4 hosts have it on b",
            ],
        )
        self.assertEqual(self.show(file, "--host=n4").stderr, done.stderr)
        self.assertEqual(self.show(file, "--host=n2").stderr, "")
        self.check_round_trip(file)
        lines = self.diff(json.dumps(host("n4", "a", "b")), json.dumps(swapped), 1)
        self.assertEqual(lines[0], "mapping  n4: NIC mlx5_0: port mlx5_0:1 went from rail a to b")
        text = self.edit(
            (FILES / "nccl.xml").read_text(), 'name="mlx5_1"', 'name="mlx5_1" rail="3"'
        )
        self.assertEqual(
            [port["rail"] for port in self.read(text)["nics"][0]["ports"]], [None, "3"]
        )

    def test_rails_of_a_machine(self):
        machine = server(self.fresh())
        where = ["--sysroot", machine.root]

        def cable(name, subnet):
            gid = f"fe80:0000:0000:000{subnet}" + ":0001" * 4
            machine.set_port(name, link_layer="InfiniBand", **{"gids/0": gid})

        for subnet, name in enumerate(NAMES):
            cable(name, subnet)
        subnets = [nic["ports"][0]["subnet"] for nic in self.host(*where)["nics"]]
        self.assertEqual(subnets[:2], [None, "fe80:0000:0000:0001"])
        env = {"GDA_TOPOLOGY": str(self.write(self.show(*where, "--format=yaml").stdout))}
        self.assertRegex(self.check("rails", *where, env=env), "^fine")
        cable(NAMES[2], 3)
        self.assertRegex(
            self.check("rails", *where, env=env, status=1), "^finding: GPU2 .*0003, where .*0002"
        )

    def test_a_gpu_that_loses_its_nic_crosses_rails(self):
        machine = server(self.fresh())
        nics = [{"name": name, "rail": n} for n, name in enumerate(NAMES)]
        file = self.write(json.dumps({"pins": {n: NAMES[n] for n in (1, 2)}, "nics": nics}))
        self.assertEqual(self.show(file, "--sysroot", machine.root).stderr, "")
        machine.set_port(NAMES[1], state="1: DOWN")
        self.assertIn(
            "GPU1 uses mlx5_1 on rail 0", self.show(file, "--sysroot", machine.root).stderr
        )

    def test_pins_by_uuid(self):
        where = ["--sysroot", server(self.fresh()).root]
        file = self.write(f"pins:\n  {uuid(3).upper()}: mlx5_1\n  {uuid(1)}: mlx5_10\n")
        saved = self.write(self.check_round_trip(file))
        for pins in file, saved:
            self.assertEqual(uses(self.host(pins, *where))[1::2], [["mlx5_10"], ["mlx5_1"]])
        amd = "gpus: [0, {index: 1, uuid: f3e53d36c58cfce0}]\npins: {GPU-f3e53d36c58cfce0: a}"
        self.assertEqual([gpu["pinned"] for gpu in self.read(amd)["gpus"]], [False, True])
        for pins, cause in [
            (f"{uuid(7)}: mlx5_1", f"unknown GPU '{uuid(7)}'"),
            (f"{uuid(1)}: mlx5_1, 1: mlx5_2", "pinned twice"),
            ("GPU-11ab: mlx5_1", "whole UUID"),
        ]:
            self.assertIn(
                cause, self.show(self.write(f"pins: {{{pins}}}"), *where, status=2).stderr
            )

    def test_a_host_that_lacks_a_gpu_of_its_file(self):
        machine = server(self.fresh())
        where = ["--sysroot", machine.root]
        saved = self.write(self.show(*where, "--format=yaml").stdout)
        self.assertRegex(self.check("gpus", *where, env={"GDA_TOPOLOGY": str(saved)}), "^fine")
        (machine.root / "sys/bus/pci/devices" / GPUS[2]).unlink()
        for pinned, file in enumerate((saved, self.write(f"pins: {{'{GPUS[2]}': mlx5_1}}"))):
            shown = self.show(*where, env={"GDA_TOPOLOGY": str(file)}, status=2 * pinned)
            self.assertIn(GPUS[3], shown.stdout)
            found = self.check("gpus", *where, env={"GDA_TOPOLOGY": str(file)}, status=1)
            self.assertRegex(found, f"^finding: .*{GPUS[2]}.* is missing$")
            job = self.write(json.dumps({"ranks": 1, "command": "true", "topology": str(file)}))
            done = self.gdactl("topology", "diff", "--job", job, *where, status=1)
            self.assertRegex(done.stdout, f"missing .*{GPUS[2]}.* is gone")
            shown = self.show("--job", job, *where, status=pinned)
            self.assertRegex(shown.stdout, f"differs from {file}: GPU")


if __name__ == "__main__":
    main()
