"""Each kind of file: what it means, how it may be saved, and how it is refused."""

import json
import re

from case import main
from harness import FILES, Case, nearest, uses

ROCM = (FILES / "rocm-smi.txt").read_text()
CLUSTER, NCCL, HWLOC, SMI = (
    (FILES / name).read_text() for name in ["cluster.yaml", "nccl.xml", "hwloc.xml", "smi.txt"]
)


class Meaning(Case):
    def test_cluster(self):
        hosts = {host["name"]: host for host in self.hosts("--file", FILES / "cluster.yaml")}
        self.assertEqual(" ".join(hosts), "node01 node02 node03 node04 vm8 vm9 vm10 spare")
        self.assertEqual(uses(hosts["node03"]), [["mlx5_1"], ["mlx5_10"]])
        self.assertEqual(uses(hosts["node04"]), [["mlx5_2"], ["mlx5_10"]])
        self.assertEqual(uses(hosts["vm10"]), [["mlx5_0"], ["mlx5_1", "mlx5_2"]])
        self.assertEqual(
            [nic["ports"][0]["rate"] for nic in hosts["node01"]["nics"]], [400, 200, 400]
        )
        self.assertEqual(
            hosts["node01"]["gpus"][0]["paths"],
            {"0000:18:00.0": "PIX", "0000:3a:00.0": "NODE", "0000:98:00.0": "SYS"},
        )
        self.assertEqual(self.host("--file", FILES / "cluster.yaml", "--host", "vm9"), hosts["vm9"])
        self.show("--file", FILES / "cluster.yaml", "--host", "vm11", status=2)

    def test_nccl(self):
        host = self.read(NCCL)
        self.assertEqual(
            [(gpu["bus_id"], gpu["numa"], gpu["cpus"]) for gpu in host["gpus"]],
            [("0000:9b:00.0", None, "16-32"), ("0000:1b:00.0", 0, "0-15")],
        )
        self.assertEqual(nearest(host), ["SYS", "PIX"])
        self.assertEqual([nic["name"] for nic in host["other_nics"]], ["eno1"])

    def test_two_ports_with_one_guid(self):
        (nic,) = self.read(NCCL)["nics"]
        self.assertEqual([port["name"] for port in nic["ports"]], ["mlx5_0", "mlx5_1"])
        (nic,) = self.read(NCCL, "--nics", "mlx5_1")["nics"]
        self.assertEqual([port["usable"] for port in nic["ports"]], [False, True])

    def test_devices_that_nccl_fused(self):
        fused = self.edit(NCCL, '"mlx5_0" dev="0" speed="2', '"mlx5_0+mlx5_1" dev="0" speed="4')
        self.assertEqual(self.read(re.sub('<net name="mlx5_1".*', "", fused)), self.read(NCCL))

    def test_pins_leave_the_other_nics_to_the_other_gpus(self):
        host = self.read("gpus: [0, 1, 2, 3]\nnics: [a, b, c, d]\npins: {0: c, 3: a}")
        self.assertEqual(uses(host), [["c"], ["b"], ["d"], ["a"]])

    def test_long_text_is_never_cut_inside_a_character(self):
        for length, kept in (40, True), (400, False):
            guid = "0x1" + "\xe9" * length
            path = self.write(self.edit(NCCL, "0x11223344aabbccdd", guid))
            (nic,) = self.host("--file", path)["nics"]
            self.assertEqual(nic["ports"][0]["guid"], guid if kept else None)
            self.check_round_trip("--file", path)

    def test_paths_name_nics_in_any_way(self):
        text = "nics: [a, {name: b, port: 2}, '1b:00.0']\n"
        text += "gpus: [{index: 0, paths: {a: SYS, 'b:%d': PIX, '00000000:1B:00.0': PHB}}]"
        (gpu,) = self.read(text % 2)["gpus"]
        self.assertEqual(gpu["paths"], {"a": "SYS", "b": "PIX", "0000:1b:00.0": "PHB"})
        self.assertIn("unknown NIC 'b:1'", self.show("-f", self.write(text % 1), status=2).stderr)

    def test_ports_listed_as_words(self):
        (nic,) = self.read("nics: ['a:1', 'a:2']")["nics"]
        self.assertEqual([port["port"] for port in nic["ports"]], [1, 2])

    def test_an_unknown_numa_node_with_no_device_is_not_listed(self):
        host = self.read(self.edit(NCCL, "</system>", '<cpu numaid="-1" affinity="f"/></system>'))
        self.assertEqual(host, self.read(NCCL))

    def test_nccl_ranks_that_each_call_their_gpu_0(self):
        host = self.read(self.edit(NCCL, '<gpu dev="1"', '<gpu dev="0"'))
        self.assertEqual([gpu["bus_id"] for gpu in host["gpus"]], ["0000:1b:00.0", "0000:9b:00.0"])

    def test_nccl_dump_of_two_hosts(self):
        cpus = NCCL[NCCL.index("<cpu") : NCCL.index("</system>")]
        both = "".join(cpus.replace("<cpu", f'<cpu host_hash="{h}"') for h in ["0xa", "0xb"])
        hosts = self.hosts("--file", self.write(f"<system>{both}</system>"))
        self.assertEqual([(h["name"], len(h["gpus"])) for h in hosts], [("0xa", 2), ("0xb", 2)])
        self.assertEqual(self.read(NCCL.replace("<cpu", '<cpu host_hash="0xa"')), self.read(NCCL))

    def test_hwloc(self):
        host = self.read(HWLOC)
        self.assertEqual((host["name"], nearest(host)), ("node01", ["PIX", "SYS"]))
        self.assertEqual(uses(host), [["mlx5_1"], ["mlx5_1"]])
        v3 = self.edit(HWLOC, 'version="2.0"', 'version="3.0"')
        v3 = v3.replace('osdev_type="2"', 'osdev_type="16"').replace('_type="3"', '_type="48"')
        self.assertEqual(self.read(v3), host)
        v1 = re.sub(r'<object type="Package".*\n *(<object type="NUMANode".*)/>', r"\1>", HWLOC)
        self.assertEqual(self.read(self.edit(v1, ' version="2.0"', "")), host)

    def test_nvidia_smi(self):
        host = self.read(SMI)
        self.assertEqual((uses(host), nearest(host)), ([["mlx5_2"], ["mlx5_10"]], ["PXB", "PIX"]))
        self.assertEqual((host["gpus"][1]["numa"], host["gpus"][1]["cpus"]), (1, "8-15,24-31"))

    def test_small_matrices(self):
        self.assertEqual(uses(self.read("\tGPU0\tmlx5_0\nGPU0\t X \tPIX\n")), [["mlx5_0"]])
        (gpu,) = self.read("GPU3\tCPU Affinity\tNUMA Affinity\nGPU3\t X \t\t1\n")["gpus"]
        self.assertEqual((gpu["index"], gpu["cpus"]), (3, None))

    def test_a_matrix_with_no_legend_says_so(self):
        done = self.show("--file", self.write(SMI[: SMI.index("NIC Legend")]))
        self.assertIn("lacks its NIC legend", done.stderr)
        self.assertEqual(self.show("--file", FILES / "smi.txt").stderr, "")

    def test_yaml_reads_back(self):
        for path in FILES.iterdir():
            self.check_round_trip("--file", path)
        pinned = self.show("--file", FILES / "nccl.xml", "--nics", "mlx5_1", "--format", "yaml")
        self.assertIn('"0000:1b:00.0": ["mlx5_1:1"]', pinned.stdout)


class AsSaved(Case):
    def same(self, original, variants):
        want = self.hosts("--file", self.write(original))
        for name, variant in variants.items():
            with self.subTest(name):
                self.assertNotEqual(variant, original)
                self.assertEqual(self.hosts("--file", self.write(variant)), want)

    def test_encodings(self):
        for text in CLUSTER, NCCL, HWLOC, SMI:
            windows = text.replace("\n", "\r\n")
            variants = {
                "BOM": "\ufeff" + text,
                "CRLF": windows,
                "CR": text.replace("\n", "\r"),
                "UTF-16": windows.encode("utf-16"),
                "UTF-16BE": ("\ufeff" + text).encode("utf-16-be"),
                "UTF-16 with no BOM": text.encode("utf-16-le"),
                "UTF-32": text.encode("utf-32"),
                "blank lines": f"\n \n{text}\t\n",
                "fenced": f"```text\n{text}```\n",
            }
            self.same(text, variants)

    def test_yaml(self):
        self.same(
            CLUSTER,
            {
                "markers": f"%YAML 1.1\n---\n{CLUSTER}...\n---\n",
                "comments": CLUSTER.replace("\n", " # note\n\t# more\n"),
                "a matrix in a comment": "# " + SMI.replace("\n", "\n# ") + "\n" + CLUSTER,
                "Windows-1252": f"# caf\xe9\n{CLUSTER}".encode("cp1252"),
                "quoted numbers": re.sub(r": (\d+)([,}\n])", r': "\1"\2', CLUSTER),
                "units": CLUSTER.replace("rate: 400", "rate: 400.0 Gb/s"),
                "bare bus ids": re.sub(r'"(0000:.*?)"', r"\1", CLUSTER),
            },
        )
        flow = '{"pins": {"0": ["a", "b"], "GPU1": ["c"]}}'
        self.same("pins:\n  0:\n    - a\n    - b\n  1: c\n", {"JSON": flow})
        lists = {text: f"pins:\n  0: {text}\n  1: c" for text in ["a,b", "a, b", "a b"]}
        self.same(flow, {**lists, "a remark": "pins:\n  GPU0 : [a, b] # Affinity\n  GPU1: c"})

    def test_a_matrix_in_an_xml_comment(self):
        self.same(NCCL, {"comment": f"<!--\n{SMI}-->{NCCL}"})

    def test_bus_ids(self):
        for text in CLUSTER, NCCL, HWLOC:
            variants = {
                "upper case": re.sub(r"0000:\w\w", lambda found: found[0].upper(), text + "\n"),
                "no domain": text.replace('"0000:', '"'),
                "short domain": text.replace('"0000:', '"0:'),
                "long domain": text.replace('"0000:', '"00000000:'),
            }
            self.same(text, variants)

    def test_pasted_matrices(self):
        underlined = SMI.replace("\tGPU0", "\t\x1b[4mGPU0", 1).replace("ID\n", "ID\x1b[0m\n")
        peers = "\n \tGPU0\tGPU1\n GPU0\tX\tOK\n GPU1\tOK\tX\n"
        self.same(
            SMI,
            {
                "underlined": underlined,
                "ESC lost": underlined.replace("\x1b", ""),
                "ESC replaced": underlined.replace("\x1b", "\ufffd"),
                "in Markdown": f"Here:\n```\n$ nvidia-smi topo -m\n{SMI.expandtabs().lstrip()}```",
                "quoted": "> " + SMI.replace("\n", "\n> "),
                "no-break spaces": SMI.replace("\t", "\xa0 "),
                "SOC": SMI.replace("SYS", "SOC"),
                "another matrix": SMI + peers,
                "another matrix first": peers + SMI,
                "in HTML": f"<details>\n<summary>GPU0 is slow</summary>\n\n{SMI}</details>",
                "after a title": "GPU Topology: " + SMI,
                "through pdsh": "n1: " + SMI.replace("\n", "\nn1: "),
                "double-spaced": SMI.replace("\n", "\n\n"),
                "legend on one line": SMI.replace("\n  NIC", " NIC"),
                "in bold": re.sub(r"GPU\d", r"**\g<0>**", SMI).replace("_", "\\_"),
                "through syslog": underlined.replace("\t", "#011").replace("\x1b", "#033"),
                "HTML's spaces": SMI.replace("\t", "&nbsp; "),
            },
        )

    def test_a_terminal_drops_any_one_tab(self):
        old = SMI.split("\nNIC Legend")[0].replace("NIC", "mlx5_")
        bare = "\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \tNV18\t0-7\nGPU1\tNV18\t X \t8-15\n"
        for text in SMI, old, bare:
            glued = {}
            for tab in range(1, text.split("\n")[0].count("\t") + 1):
                glued[tab] = re.sub(rf"(?m)^((?:[^\t\n]*\t){{{tab}}}[^\t\n]*)\t+", r"\1", text)
            self.same(text, {tab: each for tab, each in glued.items() if each != text})

    def test_cpus_that_may_have_run_into_the_numa_node(self):
        header = "GPU0 CPU Affinity NUMA Affinity GPU NUMA ID\nGPU0 X "
        for cells, cpus, numa in [
            ("0-630 N/A", "0-63", 0),
            ("32-631N/A", "32-63", 1),
            ("1,3,5,71 N/A", "1,3,5,7", 1),
            ("0-63 N/A", "0-63", None),
            ("0-15,32-47 N/A", "0-15,32-47", None),
            ("0-4,9 N/A N/A", "0-4,9", None),
            ("0-4,91 N/A", None, None),
        ]:
            done = self.show("--format=json", self.write(header + cells))
            (gpu,) = json.loads(done.stdout)["hosts"][0]["gpus"]
            self.assertEqual((gpu["cpus"], gpu["numa"], bool(done.stderr)), (cpus, numa, not cpus))

    def test_pasted_xml_yaml_and_rocm_smi(self):
        for text in NCCL, HWLOC, CLUSTER, ROCM:
            variants = {
                "under prose": f"**GPU0 of the <system>** is slow:\n\n```\n{text}```\nAny idea?",
                "in HTML": f"<!-- Describe it -->\n<details>\n\n```\n{text}```\n</details>",
                "after a prompt": f"$ cat topology\n{text}",
            }
            if text is not CLUSTER:
                variants["quoted"] = "> " + text.replace("\n", "\n> ")
                variants["through pdsh"] = "n1: " + text.replace("\n", "\nn1: ")
                variants["between prompts"] = f"root@n1:~# cat it\n{text}root@n1:~# "
            if text is CLUSTER:
                del variants["in HTML"]
                variants["XML in a comment"] = "# " + NCCL.replace("\n", "\n# ") + "\n" + text
            self.same(text, variants)

    def test_parts_of_rocm_smi(self):
        types = ROCM[ROCM.index("Link Type") : ROCM.index("Numa Nodes")].split("\n", 1)[1]
        host = self.read(types + "\nGPU[2]\t\t: PCI Bus: 0000:C1:00.0\n")
        self.assertEqual([len(gpu["xgmi"]["peers"]) for gpu in host["gpus"]], [2, 2, 2, 0])
        self.assertEqual(host["gpus"][2]["bus_id"], "0000:c1:00.0")
        done = self.show(self.write(ROCM[: ROCM.index("Link Type")]))
        self.assertRegex(done.stdout + done.stderr, "(?s)4 GPUs.*xGMI links are unknown")

    def test_standard_input(self):
        self.assertEqual(self.host("--file", "-", input=SMI), self.read(SMI))


class Refusals(Case):
    def refuse(self, content, place, cause):
        path = self.write(content)
        with self.subTest(cause):
            done = self.show("--file", path, status=2)
            self.assertEqual(done.stdout, "")
            self.assertRegex(done.stderr, f"^{re.escape(str(path))}:{place}: .*{re.escape(cause)}")

    def test_yaml(self):
        for case in [
            ("pins:\n\t0: a\n", "2:1", "a tab indents"),
            ("pins:\n  0: a\n\t1: b\n", "3:1", "a tab indents"),
            ("name: a\npins: {}\nname: b\n", "3:1", "duplicate key 'name', first on line 1"),
            ("hosts:\n  - nmae: a\n", "2:5", "did you mean 'name'?"),
            ("gpus:\n  - {busid: 1}\n", "2:6", "did you mean 'bus_id'?"),
            ("colour: red\n", "1:1", "its keys are version"),
            ("nics: [a, b]\npins: {0: [a, c]}\n", "2:15", "unknown NIC 'c'; this host has a, b"),
            ("pins:\n  0: a,b,c,d,e\n", "2:3", "from 1 to 4 NICs, not 5"),
            ("pins:\n  0: mlx5_*\n", "2:6", "names each NIC in full"),
            ("nics: ['a:1', 'a:1']", "1:15", "listed twice"),
            ("pins:\n\xa0\xa00: a\n", "2:1", "no-break space"),
            ("version:\xa01\nname: a\n", r"1:\d+", "no-break space"),
            ("name: a\npins:\xa0{}\n", r"2:\d+", "no-break space"),
            (
                self.show("--file", FILES / "smi.txt", "--format=json").stdout,
                "4:5",
                "--format yaml",
            ),
            ("gpus: [0]\npins: {1: a}\n", "2:8", "unknown GPU '1'"),
            ("gpus: ['1b:00.0']\npins: {0: a, '1B:00.0': b}", "2:14", "pinned twice"),
            ("novelty: 1\nversion: 2\n", "2:10", "version 2 is newer"),
            ("pins: {0: [a, b, c, d, e]}", "1:8", "from 1 to 4 NICs"),
            ("gpus:\n- 1b:00.0\n- 0000:1B:00.0\n", "3:3", "listed twice, first on line 2"),
            ("nics:\n- {name: a, bus_id: '1:0.0'}\n- {name: a, bus_id: '2:0.0'}", "3:3", "twice"),
            ("hosts:\n- name: n[1-3]\n- name: n2\n", "3:9", "'n2' is named twice"),
            ("name: n[3-1]\n", "1:7", "runs backwards"),
            ("name: [n[1-2]]\n", "1:9", "quote text"),
            ("name: \xe9\xe9\ngpus: [{index: 0, cpus: all}]", "2:25", "cpus must be a list"),
            ("pins: *gone\n", "1:7", "no anchor &gone"),
            ("templates: &a [*a]\n", "1:16", "inside its own anchor"),
            ("name: a\n---\nname: b\n", "3:1", "a second document"),
            ('name: "a\\0b"\n', "1:7", "zero byte"),
            ("# nothing\n", "1:1", "empty"),
            ("version: 1\n", "1:1", "describes no host"),
            ("Some prose.\n", "1:1", "no topology"),
            (b"\x7fELF\x02\x01\x01\x00", "1:8", "not a text file"),
        ]:
            self.refuse(*case)

    def test_xml(self):
        for case in [
            (NCCL[: NCCL.index("</cpu>")], r"19:\d+", "bad XML"),
            (NCCL.replace("0000:1b:00.0", "gpu"), "5:7", "busid must be a bus id"),
            (NCCL.replace("0000:9b:", "0000:1b:"), "21:5", "listed twice"),
            (NCCL.replace('"00000000,', '"zz,'), "3:3", "not a mask"),
            (HWLOC.replace('"2.0"', '"4.0"'), "4:1", "version 4.0 is newer"),
            ("\n\n  <graphs/>", "3:3", "starts no topology"),
            (NCCL + NCCL, "32:1", "a second topology"),
            ("See:\n" + NCCL.replace("<", "&lt;"), "3:1", "escaped as HTML"),
            ('See:\n<pci busid="0000:01:00.0"/>', "2:1", "a part of NCCL's XML"),
        ]:
            self.refuse(*case)

    def test_entities_are_not_expanded(self):
        for entity in ['"node"', f'SYSTEM "{self.write("secret")}"']:
            text = f'<!DOCTYPE system [<!ENTITY e {entity}>]><system><cpu a="&e;"/></system>'
            self.refuse(text, r"1:\d+", "entities and other declarations are not expanded")

    def test_matrices(self):
        for case in [
            (SMI[: SMI.index("GPU1\tNV4")], "1:2", "the row of GPU1 is missing"),
            (SMI.replace("\tPXB\t0-7", "\nPXB\t0-7"), "2:17", "ends before the column of mlx5_2"),
            (SMI.replace("\tPIX\tSYS\t8", "\tSYS\t8"), "3:18", "not '8-15,24-31'"),
            (SMI + SMI, "11:2", "a second matrix"),
            ("GPU0 NIC0\nNIC1\nGPU0 X PIX SYS\n", "3:12", "more cells than the header"),
            (ROCM[: ROCM.index("GPU3   PCIE")], "17:47", "the row of GPU3 is missing"),
            (ROCM.replace("XGMI         PCIE", "XGMI\nPCIE"), "18:38", "ends before the column"),
            (ROCM + ROCM, "36:1", "a second table"),
            ("Mine:\nLINK TYPE TABLE:\n  0000:c1:00.0 SELF", "2:1", "amd-smi"),
        ]:
            self.refuse(*case)

    def test_limits(self):
        bomb = "templates:\n  - &a0 [x, x]\n"
        bomb += "".join(f"  - &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
        chain = "templates:\n  - &a0 []\n" + "".join(f"  - &a{n + 1} [*a{n}]\n" for n in range(99))
        gpus = ", ".join(map(str, range(250)))
        for content, cause in [
            (bomb, "limit of 8000000 values"),
            (
                f"a: &a {{{', '.join(map(str, range(99999)))}}}\nb: "
                + "{<<: " * 60
                + "*a"
                + "}" * 60,
                "values",
            ),
            ("[" + "x," * 200001, "limit of 200000 items"),
            (chain, "limit of 64 levels"),
            ("[" * 100000, "limit of 64 levels"),
            ("<system>" + "<a>" * 100000, "limit of 64 levels"),
            ("name: n[1-99999999999]", "limit of 100000 hosts"),
            ("name: a[1-999]b[1-999]c[1-999]", "limit of 100000 hosts"),
            (NCCL.replace("<cpu", '<cpu host_hash="' + "\xe9" * 200 + '"'), "limit of 255 bytes"),
            ("name: " + "n" * 256, "limit of 255 bytes"),
            ("name: " + "n" * (1 + 2**20), "limit of 1048576 bytes"),
            (f"gpus: [{gpus}, 250, 251, 252, 253, 254, 255, 256]", "limit of 256 GPUs"),
            ("switches: [{" * 25 + "}]" * 25, "limit of 24 levels"),
            ("<system>" + " " * 2**24, "limit of 16 MiB"),
        ]:
            self.refuse(content, r"\d+:\d+", cause)
        self.assertIn("limit of 128 MiB", self.show("--file", "/dev/zero", status=2).stderr)

    def test_ten_thousand_hosts_are_within_the_limits(self):
        text = self.edit(CLUSTER, "node[01-03]", "rack[001-100]-[001-100]")
        self.assertIn("10005 hosts", self.gdactl("validate", self.write(text)).stdout)

    def test_validate_reports_every_file(self):
        paths = [self.write("nmae: a"), FILES / "nccl.xml", self.scratch / "absent", self.scratch]
        done = self.gdactl("validate", "--format", "json", *paths, status=2)
        files = json.loads(done.stdout)["files"]
        self.assertEqual([file["valid"] for file in files], [False, True, False, False])
        self.assertEqual(done.stderr.splitlines(), [f["error"] for f in files if f["error"]])


if __name__ == "__main__":
    main()
