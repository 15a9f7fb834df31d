"""Discovery and mapping on made-up machines, and what gda_job_join makes of them."""

import os
import shutil
import sys

from case import main
from harness import FILES, Case, nearest, uses
from machine import AMD_GPU, CONNECTX, GPU, GPUS, NAMES, NICS, Machine, server, uuid

RAILS = [[name] for name in NAMES]


class OnServer(Case):
    def setUp(self):
        super().setUp()
        self.machine = server(self.fresh())
        self.where = ["--sysroot", self.machine.root]


class Discovery(OnServer):
    def test_devices_that_cannot_carry_traffic(self):
        machine = server(self.fresh())
        card = (machine.root / "sys/bus/pci/devices" / NICS[0]).resolve().relative_to(machine.root)
        for name in "smi0", "smi-mlx5_1":
            machine.put(f"{card}/infiniband/{name}/ports/1/state", "4: ACTIVE")
            machine.link(f"sys/class/infiniband/{name}", f"{card}/infiniband/{name}")
        for number in 1, 2:
            function = machine.device(f"{NICS[0][:-1]}{number}", CONNECTX, 0, card.parent)
            machine.rdma(function, f"mlx5_2{number}")
            machine.link(f"{function}/physfn", card)
        machine.set_port("mlx5_21", **{f"gids/{n}": ":".join(["0000"] * 8) for n in (4, 5)})
        host = self.host("--sysroot", machine.root)
        self.assertEqual(uses(host)[0], ["mlx5_1", "mlx5_22"])
        self.assertEqual([port["name"] for port in host["nics"][0]["ports"]], ["mlx5_1"])
        machine.set_port("mlx5_22", link_layer="InfiniBand")
        self.assertEqual(uses(self.host("--sysroot", machine.root))[0], ["mlx5_22"])

    def test_server(self):
        host = self.host(*self.where)
        self.assertEqual(host["name"], "node01.example.org")
        self.assertEqual(host["numa"], [{"id": 0, "cpus": "0-3"}, {"id": 1, "cpus": "4-7"}])
        self.assertEqual([gpu["bus_id"] for gpu in host["gpus"]], GPUS, "no BMC, no NVSwitch")
        self.assertEqual(uses(host), RAILS)
        gpu, (port,) = host["gpus"][2], host["nics"][0]["ports"]
        self.assertEqual(list(gpu["paths"].values()), ["SYS", "SYS", "PIX", "NODE"])
        self.assertEqual((gpu["uuid"], gpu["model"]), (uuid(2), "NVIDIA H100"))
        self.assertEqual(gpu["link"], {"speed": 32, "width": 16, "bandwidth": 63.015})
        self.assertEqual(
            (port["state"], port["rate"], port["link_layer"]), ("active", 400, "Ethernet")
        )
        self.assertEqual(self.show(*self.where).stderr, "")
        self.check_round_trip(*self.where)

    def test_trees_that_were_saved_in_part(self):
        whole = self.host(*self.where)
        for config in list(self.machine.root.glob("sys/devices/**/config")):
            config.unlink()
        self.assertEqual(self.host(*self.where), whole)
        shutil.rmtree(self.machine.root / "sys/devices/system")
        self.assertEqual(self.host(*self.where), whole)
        shutil.rmtree(self.machine.root / "proc")
        self.assertEqual(uses(self.host(*self.where)), RAILS)

    def test_a_tree_whose_links_were_copied_as_folders(self):
        for link in list(self.machine.root.glob("sys/bus/pci/devices/*")):
            files = [path for path in link.resolve().iterdir() if path.is_file()]
            link.unlink()
            link.mkdir()
            for path in files:
                shutil.copy(path, link)
        self.assertEqual(nearest(self.host(*self.where)), ["PIX"] * 4)

    def test_the_nearest_nic_is_down(self):
        self.machine.set_port("mlx5_1", state="1: DOWN")
        host = self.host(*self.where, "--explain")
        self.assertEqual(uses(host), [["mlx5_2"], *RAILS[1:]])
        self.assertEqual(host["gpus"][0]["nearest"], {"path": "PIX", "nics": [NICS[0]]})
        self.assertRegex(host["gpus"][0]["reason"], r"is NODE.*mlx5_1 \(PIX\) is down")

    def test_filters(self):
        for text, want in {
            "mlx5_1": [["mlx5_1"]] * 4,
            "=mlx5_10:1": [["mlx5_10"]] * 4,
            "mlx5_*": RAILS,
            "^mlx5_1": [["mlx5_2"], *RAILS[1:]],
            "^mlx5_1,mlx5_10": [["mlx5_2"]] * 2 + [["mlx5_11"]] * 2,
            "mlx5_1*,^mlx5_11": [["mlx5_1"]] * 2 + [["mlx5_10"]] * 2,
            "24:00.0": [["mlx5_2"]] * 4,
            "eno1": [["eno1"]] * 4,
            "veth0": [["veth0"]] * 4,
        }.items():
            self.assertEqual(uses(self.host(*self.where, "--nics", text)), want, text)
        self.assertEqual(uses(self.host(*self.where, env={"GDA_NICS": "mlx5_2"})), [["mlx5_2"]] * 4)
        self.assertIn("'mlx5_3' in", self.show(*self.where, "--nics", "mlx5_2,mlx5_3").stderr)

    def test_an_interface_named_like_its_device(self):
        self.machine.interface(f"sys/bus/pci/devices/{NICS[1]}", "mlx5_2")
        self.assertEqual(len(self.host(*self.where, "--nics", "mlx5_2")["nics"]), 4)

    def test_a_filter_that_matches_nothing(self):
        for text in "mlx5", "mlx5_1:2", "^mlx5_*":
            done = self.show(*self.where, "--nics", text, status=2)
            self.assertIn(f"'{text}' matches no NIC", done.stderr)
            self.assertIn("mlx5_1, mlx5_2, mlx5_10, mlx5_11", done.stderr)

    def ordinals(self, where, **env):
        host = self.host(*where, env=env)
        self.assertEqual(sorted(uses(host)), sorted(RAILS))
        return {gpu["ordinal"]: gpu["bus_id"] for gpu in host["gpus"] if gpu["visible"]}

    def test_cuda_visible_devices(self):
        for text, want in {
            "3": {0: GPUS[3]},
            "2,0,-1,1": {0: GPUS[2], 1: GPUS[0]},
            f"{uuid(3)},GPU-11AB": {0: GPUS[3], 1: GPUS[1]},
            "": {},
        }.items():
            self.assertEqual(self.ordinals(self.where, CUDA_VISIBLE_DEVICES=text), want)
        self.machine.set(GPUS[1], device="0x20b0")  # CUDA now sorts them by speed
        host = self.host(*self.where, env={"CUDA_VISIBLE_DEVICES": "3"})
        self.assertEqual({gpu["visible"] for gpu in host["gpus"]}, {None})

    def test_rocm_visible_devices(self):
        machine = server(self.fresh(), AMD_GPU)
        where = ["--sysroot", machine.root]
        machine.set(GPUS[0], unique_id="4c04714172e6268f")
        for node, bus in enumerate([0, 0x93, 0xA3, 0x13, 0x23]):
            machine.put(
                f"sys/class/kfd/kfd/topology/nodes/{node}/properties",
                f"simd_count {bus}\nlocation_id {bus << 8}\ndomain 0",
            )
        self.assertEqual(self.ordinals(where, HIP_VISIBLE_DEVICES="0"), {0: GPUS[2]})
        self.assertEqual(
            self.ordinals(where, ROCR_VISIBLE_DEVICES="1,3", HIP_VISIBLE_DEVICES="1"), {0: GPUS[1]}
        )
        self.assertEqual(
            self.ordinals(where, ROCR_VISIBLE_DEVICES="GPU-4c04714172e6268f"), {0: GPUS[0]}
        )

    def test_a_file_over_the_machine(self):
        pins = "hosts:\n- name: node[01-02]\n  pins:\n    0: mlx5_11\n    '23:00.0': [%s]\n"
        pins += "- name: other\n"
        host = self.host(*self.where, "--file", self.write(pins % "mlx5_1, '94:00.0'"))
        self.assertEqual(uses(host), [["mlx5_11"], ["mlx5_1", "mlx5_10"], *RAILS[2:]])
        done = self.show(*self.where, "--file", self.write(pins % "mlx5_3"), status=2)
        self.assertIn(":5:17: unknown NIC 'mlx5_3'; this host has eno1, mlx5_1,", done.stderr)
        done = self.show(*self.where, "--file", self.write("name: a[1-2]"), status=2)
        self.assertIn("no host called 'node01.example.org'", done.stderr)
        done = self.show(*self.where, "--file", self.write("pins: {7: mlx5_1}"), status=2)
        self.assertIn(":1:8: unknown GPU", done.stderr)

    def test_the_file_that_jobs_would_follow(self):
        env = {"GDA_TOPOLOGY": str(self.write("pins: {0: mlx5_11}"))}
        self.assertEqual(uses(self.host(*self.where, env=env))[0], ["mlx5_11"])
        self.assertEqual(uses(self.host("--file", self.write("pins: {0: a}"), env=env)), [["a"]])
        saved = self.write(self.show(*self.where, "--format=yaml", env=env).stdout)
        self.gdactl("topology", "diff", saved, *self.where, env=env)
        self.gdactl("topology", "diff", saved, *self.where, status=1)
        env = {"GDA_TOPOLOGY": str(self.write("pins: {0: mlx5_3}"))}
        self.assertIn("unknown NIC", self.gdactl("doctor", *self.where, env=env, status=2).stderr)

    def test_a_file_of_another_machine(self):
        done = self.show(*self.where, "--file", FILES / "nccl.xml")
        self.assertIn("describes none of this machine's GPUs", done.stderr)

    def test_firmware_that_hwloc_complains_of(self):
        for bus_id in "0000:10:01.0", GPUS[0]:
            self.machine.set(bus_id, local_cpus="3c")
        self.assertIn("hwloc", self.show(*self.where, env={"HWLOC_HIDE_ERRORS": "0"}).stderr)
        self.assertEqual(self.show(*self.where).stderr, "")

    def test_a_pin_to_a_nic_that_is_down(self):
        self.machine.set_port("mlx5_11", state="1: DOWN")
        where = [*self.where, "--file", self.write("pins: {0: mlx5_11}")]
        self.assertEqual(uses(self.host(*where))[0], ["mlx5_1"])
        self.assertIn("GPU0 is pinned to are not up", self.show(*where).stderr)


class OtherMachines(Case):
    def flat(self):
        machine = Machine(self.fresh())
        for n in range(2):
            machine.device(f"1000{n}:00:00.0", GPU, -1)
            machine.rdma(machine.device(f"010{n}:00:00.0", CONNECTX, -1), f"mlx5_{n}")
        return machine

    def test_numa_id_of_minus_one_and_wide_domains(self):
        host = self.host("--sysroot", self.flat().root)
        self.assertEqual(
            [(gpu["bus_id"], gpu["numa"], gpu["cpus"]) for gpu in host["gpus"]],
            [("10000:00:00.0", None, "0-7"), ("10001:00:00.0", None, "0-7")],
        )
        self.assertEqual(uses(host), [["mlx5_0"], ["mlx5_1"]])

    def test_a_hint_file_gives_a_flat_machine_its_tree(self):
        pair = '<cpu numaid="%d" affinity="%s"><pci busid="ffff:ff:01.0">'
        pair += (
            '<pci busid="%s:00:00.0" class="0x030200"/><pci busid="%s:00:00.0" class="0x020700"/>'
        )
        pair += "</pci></cpu>"
        hint = (
            f"<system>{pair % (0, '0f', '10000', '101')}{pair % (1, 'f0', '10001', '100')}</system>"
        )
        host = self.host("--sysroot", self.flat().root, "--file", self.write(hint))
        self.assertEqual((uses(host), nearest(host)), ([["mlx5_1"], ["mlx5_0"]], ["PIX", "PIX"]))
        self.assertEqual([gpu["cpus"] for gpu in host["gpus"]], ["0-3", "4-7"])

    def test_a_hint_file_with_only_bus_ids_and_numa_ids(self):
        node = '<cpu numaid="%d"><pci busid="%s:00:00.0"/><pci busid="%s:00:00.0"/></cpu>'
        hint = self.write(f"<system>{node % (1, 10000, 101)}{node % (0, 10001, 100)}</system>")
        root = self.flat().root
        for _ in "with hwloc", "without":
            host = self.host("--sysroot", root, "--file", hint)
            self.assertEqual(uses(host), [["mlx5_1"], ["mlx5_0"]])
            self.assertEqual([gpu["cpus"] for gpu in host["gpus"]], ["4-7", "0-3"])
            shutil.rmtree(root / "sys/devices/system/cpu", ignore_errors=True)
        env = {"HWLOC_FSROOT": str(root), "GDA_TOPOLOGY": str(hint)}
        joined = self.run_program(sys.argv[2], "10000:00:00.0", env=env).stdout
        self.assertEqual(joined.splitlines()[0], "mlx5_1:1")

    def test_a_dump_that_folds_a_card_places_both_its_functions(self):
        machine = self.flat()
        machine.rdma(machine.device("0101:00:00.1", CONNECTX, -1), "mlx5_2")
        dump = '<system><cpu><pci busid="1:0.0"><pci busid="10000:00:00.0"><gpu/></pci>'
        dump += '<pci busid="101:00:00.0"><nic><net name="mlx5_1+mlx5_2"/></nic></pci>'
        dump += "</pci></cpu></system>"
        host = self.host("--sysroot", machine.root, "--file", self.write(dump))
        self.assertEqual(uses(host)[0], ["mlx5_1", "mlx5_2"])

    def test_no_gpu_or_no_nic(self):
        machine = Machine(self.fresh())
        self.assertIn("no GPU and no NIC", self.show("--sysroot", machine.root).stdout)
        machine.device("0000:10:00.0", GPU, 0)
        self.assertIn("1 GPU and no NIC", self.show("--sysroot", machine.root).stdout)
        (gpu,) = self.host("--sysroot", machine.root)["gpus"]
        self.assertEqual((gpu["nearest"], gpu["assigned"]), ({"path": None, "nics": []}, []))
        self.assertIn("no sys folder", self.show("--sysroot", self.scratch, status=2).stderr)

    def test_this_machine(self):
        self.assertEqual(self.host()["name"], os.uname().nodename)
        self.gdactl("topology", "diff", self.write(self.check_round_trip()))


class Join(OnServer):
    """The probe joins a job as if its GPU 0 had a given bus id, and prints its NICs and CPUs."""

    def join(self, gpu, cpus=None, status=0, **env):
        done = self.run_program(
            sys.argv[2],
            *gpu.split(),
            env={"HWLOC_FSROOT": str(self.machine.root), **env},
            status=status,
            preexec_fn=lambda: cpus and os.sched_setaffinity(0, cpus),
        )
        self.assertEqual(done.stderr, "")
        first, second = done.stdout.splitlines()
        return first, set(map(int, second.split()))

    def test_nics_go_by_bus_id(self):
        for gpu, name in zip(GPUS, NAMES, strict=True):
            self.assertEqual(self.join("0000" + gpu.upper())[0], f"{name}:1")
        self.assertEqual(self.join(GPUS[3], GDA_NICS="mlx5_1")[0], "mlx5_1:1")
        pins = str(self.write("pins: {3: [mlx5_2, mlx5_1]}"))
        self.assertEqual(self.join(GPUS[3], GDA_TOPOLOGY=pins)[0], "mlx5_2:1,mlx5_1:1")

    def test_binding_only_narrows(self):
        allowed = os.sched_getaffinity(0)
        low, high = min(allowed), max(allowed)
        file = str(self.write(f"gpus: [{{index: 0, cpus: '{high},{high + 1}'}}]"))
        self.assertEqual(self.join(GPUS[0], GDA_TOPOLOGY=file)[1], {high})
        self.assertEqual(self.join(GPUS[0], {low}, GDA_TOPOLOGY=file)[1], {low})
        self.assertEqual(self.join(f"{GPUS[0]} fail", status=1, GDA_TOPOLOGY=file)[1], allowed)
        mask = f"{1 << high % 32:x}" + ",00000000" * (high // 32)
        self.machine.put("sys/devices/system/node/node0/cpumap", mask)
        self.assertEqual(self.join(GPUS[0])[1], {high})
        self.assertEqual(self.join("host")[1], allowed)

    def test_ranks_are_not_shared_between_infiniband_and_roce(self):
        self.machine.set_port(NAMES[0], state="1: DOWN")
        self.machine.set_port(NAMES[1], state="1: DOWN")
        self.machine.set_port(NAMES[3], link_layer="InfiniBand")
        for rank in GPUS[0], GPUS[1], "host 0", "host 1":
            self.assertEqual(self.join(rank)[0], f"{NAMES[3]}:1")
        explained = self.show(*self.where, "--explain").stdout
        self.assertIn("(SYS) is not InfiniBand", " ".join(explained.split()))

    def test_ranks_in_host_memory(self):
        self.assertEqual([self.join(f"host {n}")[0] for n in (1, 4)], ["mlx5_2:1", "mlx5_1:1"])
        self.assertEqual(self.join("host 1", GDA_NICS="mlx5_1?")[0], "mlx5_10:1,mlx5_11:1")
        self.assertEqual(self.join("host", GDA_NICS="veth0")[0], "veth0")

    def test_errors(self):
        self.assertIn("has eno1, mlx5_1", self.join(GPUS[0], status=1, GDA_NICS="mlx5")[0])
        self.assertIn("cannot open", self.join("host", status=1, GDA_TOPOLOGY="absent.yaml")[0])
        pins = str(self.write("pins: {0: mlx5_3}"))
        self.assertIn(":1:11: unknown NIC", self.join(GPUS[0], status=1, GDA_TOPOLOGY=pins)[0])
        self.machine.set_port("mlx5_1", state="1: DOWN")
        self.assertIn("is up", self.join(GPUS[0], status=1, GDA_NICS="mlx5_1")[0])

    def test_a_sandbox_that_shows_no_devices(self):
        self.machine = Machine(self.fresh())
        self.assertEqual(self.join(GPUS[0]), ("", os.sched_getaffinity(0)))


if __name__ == "__main__":
    main()
