"""The output formats, diff, and names that try to be more than text."""

import json
import shutil
from xml.etree import ElementTree

from case import main, skip
from harness import FILES, Case, uses
from machine import GPUS, NICS, server

TABLE = """\
node01: 2 GPUs and 2 NICs

GPU   Bus id        NUMA  PCIe link  CPUs  Path  Uses
GPU0  0000:13:00.0  0     63 GB/s    0-3   NODE  mlx5_1
GPU1  0000:90:00.0  1     -          4-7   SYS   mlx5_1

NIC     Bus id        NUMA  PCIe link  State   Used by
mlx5_0  0000:14:00.0  0     63 GB/s    down    -
mlx5_1  0000:30:00.0  0     -          active  GPU0, GPU1
Not RDMA, and used only when named: eno1

      mlx5_0  mlx5_1
GPU0  PIX     NODE*
GPU1  SYS     SYS*
"""

TREE = """\
node01: 2 GPUs and 2 NICs
|-- NUMA node 0  CPUs 0-3
|   |-- Host bridge
|   |   `-- Switch  0000:11:00.0  63 GB/s
|   |       |-- GPU0  0000:13:00.0  63 GB/s  uses mlx5_1
|   |       `-- RDMA NIC  0000:14:00.0  63 GB/s  mlx5_0 down
|   `-- Host bridge
|       `-- RDMA NIC  0000:30:00.0  mlx5_1 active
`-- NUMA node 1  CPUs 4-7
    `-- Host bridge
        |-- GPU1  0000:90:00.0  uses mlx5_1
        `-- NIC  0000:90:01.0  eno1 Ethernet
"""

NASTY = ['a"]; x [label="', "\\N\\", "&lt;<b>", "\x1b[2J\x9b\u202e", "x\ny: #z", "null", "%s%n"]


class Views(Case):
    def test_table_and_tree(self):
        self.assertEqual(self.show("--file", FILES / "hwloc.xml").stdout.split("* is in")[0], TABLE)
        self.assertEqual(self.show("--file", FILES / "hwloc.xml", "--format=tree").stdout, TREE)

    def test_explain(self):
        nics = [{"name": name, "rate": 100 if name == "k" else 200} for name in "abcdefghijk"]
        file = self.write(
            json.dumps({"numa": [{"gpus": [0, 1, 2], "nics": nics}], "pins": {2: "a"}})
        )
        text = self.show("--file", file, "--explain").stdout
        self.assertRegex(text, "GPU0: .* PHB.* 200 Gb/s.* 3 GPUs tie for these 10.*: b, c, d, e.")
        self.assertRegex(text, r"GPU1: .*: f, g, h, i. .* k \(PHB\) gives only 100 Gb/s")
        self.assertIn("GPU2: Pinned to a.", text)
        file = self.write(json.dumps({"gpus": [0], "nics": nics}))
        self.assertIn("at most 4", self.show("--file", file, "--explain").stdout)

    def test_a_wide_matrix_comes_in_blocks(self):
        nics = [f"rdmap{n}s0" for n in range(100, 132)]
        file = self.write(json.dumps({"numa": [{"gpus": list(range(8)), "nics": nics}]}))
        lines = self.show("--file", file).stdout.splitlines()
        self.assertLessEqual(max(map(len, lines)), 120)
        self.assertEqual(" ".join(line for line in lines if line[:1] == " ").split(), nics)
        self.assertEqual(sum(line.count("PHB*") for line in lines), 32)
        self.assertIn("\n      mlx5_0+mlx5_1\n", self.show("--file", FILES / "nccl.xml").stdout)

    def test_matrices_fit_the_terminal(self):
        gpus = [{"index": n, "nvlink": {"switches": 18}} for n in range(40)]
        file = self.write(json.dumps({"gpus": gpus, "nics": [f"mlx5_{n}" for n in range(40)]}))
        for width in 40, 80, 1000:
            text = self.show(file, env={"COLUMNS": str(width)}).stdout
            headings = [line for line in text.splitlines() if line[:1] == " "]
            self.assertLessEqual(max(map(len, headings)), width)
            self.assertEqual((len(" ".join(headings).split()), text.count("?*")), (81, 40))
            self.assertEqual(text.count("NV18"), 40 * 40)

    def test_pcie_links_have_one_unit(self):
        for name in "hwloc.xml", "nccl.xml":
            self.assertRegex(self.show(FILES / name).stdout, r"(?m)^GPU\d .*  63 GB/s")
        self.show(FILES / "smi.txt", "--file", FILES / "smi.txt", status=2)

    def test_an_equally_near_nic_is_not_left_idle(self):
        def host(gpus, rate, **more):
            nics = [
                {"name": "a", "rate": 400, "link_layer": "InfiniBand"},
                {"name": "b", "rate": rate, **more},
            ]
            return json.dumps({"numa": [{"gpus": list(range(gpus)), "nics": nics}]})

        for text, taken in [
            (host(4, 300), "aabb"),
            (host(4, 100), "aaab"),
            (host(2, 200), "ab"),
            (host(2, 100), "aa"),
            (host(1, 300), "a"),
            (host(4, 300, link_layer="Ethernet"), "aaaa"),
        ]:
            self.assertEqual("".join(name for (name,) in uses(self.read(text))), taken)
        text = self.show(self.write(host(4, 300)), "--explain").stdout
        self.assertRegex(text, "GPU1: .* 2 GPUs share it.*\nGPU2: .* so it takes b.\n")

    def draw(self, file):
        graph = self.show("--file", file, "--format", "dot").stdout
        svg = ElementTree.fromstring(self.run_program("dot", "-Tsvg", input=graph).stdout)
        kinds = [group.get("class") for group in svg.iter()]
        texts = [text.text for text in svg.iter("{http://www.w3.org/2000/svg}text")]
        return kinds.count("node"), kinds.count("edge"), texts

    def test_graph(self):
        nodes, edges, texts = self.draw(FILES / "hwloc.xml")
        self.assertEqual((nodes, edges), (11, 9 + 2))
        self.assertIn("mlx5_0 down", texts)

    def test_names_stay_text(self):
        file = self.write(json.dumps({"name": 'h"\x1b', "gpus": [0], "nics": NASTY}))
        host = self.host("--file", file)
        self.assertEqual(sorted(nic["name"] for nic in host["nics"]), sorted(NASTY))
        self.check_round_trip("--file", file)
        outputs = [self.show("--file", file, "--nics", "none", status=2).stderr]
        outputs += [self.gdactl("topology", "diff", file, FILES / "smi.txt", status=1).stdout]
        for form in ["table", "--explain"], ["tree"], ["json"], ["yaml"], ["dot"]:
            outputs.append(self.show("--file", file, "--format", *form).stdout)
        for output in outputs:
            self.assertNotRegex(output, "[\x1b\x9b\u202e]|\ny")
        nodes, _, texts = self.draw(file)
        self.assertEqual(nodes, 1 + len(NASTY))
        self.assertLessEqual({*NASTY[:3], r"\x1b[2J\u009b\u202e"}, set(texts))

    def test_a_host_name_is_not_a_range(self):
        text = self.edit((FILES / "hwloc.xml").read_text(), "node01", "n[1-2],\\x")
        self.check_round_trip("--file", self.write(text))


class Diff(Case):
    def changes(self, *args, status):
        done = self.gdactl("topology", "diff", "--format", "json", *args, status=status)
        return [(each["change"], each["device"]) for each in json.loads(done.stdout)["changes"]]

    def test_against_the_machine(self):
        machine = server(self.fresh())
        where = ["--sysroot", machine.root]
        saved = self.write(self.show(*where, "--format", "yaml").stdout)
        self.assertEqual(self.gdactl("topology", "diff", saved, *where).stdout, "No differences.\n")

        machine.set(GPUS[1], current_link_width=8)
        machine.set("0000:91:00.0", current_link_speed="16.0 GT/s PCIe")
        machine.set_port("mlx5_1", rate="200 Gb/sec")
        slow = [f"GPU1 ({GPUS[1]})", f"NIC mlx5_1 ({NICS[0]})", "switch 0000:91:00.0"]
        self.assertEqual(self.changes(saved, *where, status=1), [("slower", each) for each in slow])
        now = self.write(self.show(*where, "--format", "yaml").stdout)
        self.assertEqual(self.changes(now, saved, status=0), [("faster", each) for each in slow])

        machine.set_port("mlx5_11", state="1: DOWN")
        (machine.root / "sys/bus/pci/devices" / GPUS[0]).unlink()
        self.assertEqual(
            self.changes(now, *where, status=1),
            [
                ("missing", f"GPU0 ({GPUS[0]})"),
                ("mapping", f"GPU3 ({GPUS[3]})"),
                ("slower", f"NIC mlx5_11 ({NICS[3]})"),
            ],
        )

    def test_mapping_alone(self):
        files = [self.write(f"nics: [a, b]\npins: {{0: {nic}}}") for nic in "ab"]
        done = self.gdactl("topology", "diff", *files, status=1)
        self.assertEqual(done.stdout, "mapping  GPU0: used a and now uses b\n")

    def test_another_port_of_the_same_nic(self):
        files = [self.write(f"nics: ['a:1', 'a:2']\npins: {{0: 'a:{n}'}}") for n in (1, 2)]
        done = self.gdactl("topology", "diff", *files, status=1)
        self.assertEqual(done.stdout, "mapping  GPU0: no longer uses port a:1\n")
        self.gdactl("topology", "diff", files[1], files[1])
        self.assertIn("a:2 (pinned)", self.show("-f", self.write("pins: {0: 'a:2'}")).stdout)

    def test_a_nic_whose_functions_nccl_merges(self):
        def saved(*names):
            nics = [{"name": name, "bus_id": f"18:00.{n}"} for n, name in enumerate(names)]
            gpus = [{"index": 0, "bus_id": "9b:00.0"}, {"index": 1, "bus_id": "1b:00.0"}]
            return self.write(
                json.dumps({"pins": {0: names, 1: names}, "gpus": gpus, "nics": nics})
            )

        dump, both, one = FILES / "nccl.xml", saved("mlx5_0", "mlx5_1"), saved("mlx5_0")
        self.assertEqual(self.changes(dump, both, status=0), [])
        self.assertEqual(self.changes(both, dump, status=0), [])
        self.assertEqual(
            self.changes(dump, one, status=1), [("missing", "NIC mlx5_0 (0000:18:00.0)")]
        )
        self.assertIn(
            ("missing", "NIC mlx5_1 (0000:18:00.1)"), self.changes(both, saved("mlx5_1"), status=1)
        )

    def test_clusters(self):
        cluster = FILES / "cluster.yaml"
        fewer = self.write(self.edit(cluster.read_text(), "01-03", "01-02"))
        self.assertEqual(self.changes(cluster, fewer, status=1), [("missing", "host")])
        self.assertEqual(self.changes(fewer, cluster, status=0), [("added", "host")])
        self.assertEqual(self.changes(cluster, cluster, status=0), [])
        rack = self.write("hosts:\n- {name: 'n[1-3]', nics: [a, b]}\n- {name: n4, nics: [a]}")
        done = self.gdactl("topology", "diff", self.write("nics: [a, b]"), rack, status=1)
        self.assertEqual(done.stdout, "missing  n4: NIC b: is gone\n")
        self.gdactl("topology", "diff", cluster, self.write("nmae: x"), status=2)


if __name__ == "__main__":
    if not shutil.which("dot"):
        skip("Graphviz is not installed")
    main()
